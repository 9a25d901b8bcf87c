#include "support/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <ranges>

namespace tilefuse {

std::string printable(std::string_view text) {
  const std::string escaped = fmt::format("{:?}", text);
  return escaped.substr(1, escaped.size() - 2);
}

std::string quote(std::string_view name) { return fmt::format("'{}'", printable(name)); }

std::string quote_list(std::span<const std::string> names, size_t limit) {
  if (names.empty()) return "none";
  auto text = fmt::to_string(fmt::join(names | std::views::take(limit) | std::views::transform(quote), ", "));
  if (names.size() > limit) text += fmt::format(" and {} more", names.size() - limit);
  return text;
}

std::string format_list(std::span<const int64_t> numbers) { return fmt::format("{}", numbers); }

std::string format_bytes(int64_t bytes) {
  constexpr std::array kUnits{"kB", "MB", "GB", "TB"};
  if (bytes < 1000) return fmt::format("{} B", bytes);
  double amount = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; amount >= 1000 && unit + 1 < kUnits.size(); ++unit) amount /= 1000;
  return fmt::format("{:.1f} {}", amount, kUnits[unit]);
}

}  // namespace tilefuse
