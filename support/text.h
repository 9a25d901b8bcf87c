#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace tilefuse {

// `text` with control characters and invalid UTF-8 escaped, so that it cannot steer a terminal.
std::string printable(std::string_view text);

// A user's name for something, as messages show it: 'name'.
std::string quote(std::string_view name);

// 'a', 'b', 'c' and 4 more.
std::string quote_list(std::span<const std::string> names, size_t limit = 8);

// Nothing, unless all of `text` is one number in the type's range.
template <class Number>
std::optional<Number> to_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// [2, 3, 4]
std::string format_list(std::span<const int64_t> numbers);

// 1.5 MB
std::string format_bytes(int64_t bytes);

}  // namespace tilefuse
