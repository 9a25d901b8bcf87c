// Options whose values are text, as the command, C and ONNX Runtime pass them.
#pragma once

#include <functional>
#include <map>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"
#include "support/text.h"

namespace tilefuse {

using Setter = std::function<void(std::string_view value)>;
using Setters = std::map<std::string, Setter, std::less<>>;

std::string quote_keys(const auto& map) {
  return quote_list(std::ranges::to<std::vector>(std::views::keys(map)), map.size());
}

template <class Number>
Number parse_number(std::string_view text) {
  const std::optional<Number> number = to_number<Number>(text);
  if (!number) {
    fail(ErrorKind::kInvalidArgument, "{} is not {} in range", quote(text),
         std::is_integral_v<Number> ? "an integer" : "a number");
  }
  return *number;
}

inline int64_t parse_integer(std::string_view text, int64_t least, int64_t most) {
  const auto number = parse_number<int64_t>(text);
  if (number < least || number > most)
    fail(ErrorKind::kInvalidArgument, "{} is not from {} to {}", number, least, most);
  return number;
}

template <class Number>
Setter number_into(Number& target) {
  return [&target](std::string_view text) { target = parse_number<Number>(text); };
}

template <class T>
Setter word_into(T& target, std::map<std::string, std::type_identity_t<T>, std::less<>> meanings) {
  return [&target, meanings = std::move(meanings)](std::string_view word) {
    const auto found = meanings.find(word);
    if (found == meanings.end())
      fail(ErrorKind::kInvalidArgument, "{} is none of {}", quote(word), quote_keys(meanings));
    target = found->second;
  };
}

inline Setter flag_into(bool& target) {
  return word_into(target, {{"0", false}, {"1", true}, {"false", false}, {"true", true}});
}

inline void apply_option(const Setters& setters, std::string_view name, std::string_view value) {
  const auto setter = setters.find(name);
  if (setter == setters.end())
    fail(ErrorKind::kInvalidArgument, "there is no option {}; the options are {}", quote(name),
         quote_keys(setters));
  with_context("the option " + quote(name), [&] { setter->second(value); });
}

inline std::pair<std::string, std::string_view> name_and_value(std::string_view text, std::string_view form) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos) fail(ErrorKind::kInvalidArgument, "{} is not {}", quote(text), form);
  return {std::string(text.substr(0, equals)), text.substr(equals + 1)};
}

}  // namespace tilefuse
