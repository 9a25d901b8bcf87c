#include "cli/display.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <new>
#include <ranges>

#include "support/text.h"

namespace tilefuse::cli {

std::string format_type(const TensorInfo& info) {
  return fmt::format("{}[{}]", name_of(info.type),
                     fmt::join(std::views::transform(info.shape, &Axis::formula), ", "));
}

std::string format_type(const Tensor& tensor) {
  return fmt::format("{}{}", name_of(tensor.type()), format_list(tensor.shape()));
}

std::string format_dims(const Dims& dims) {
  std::string text;
  for (const auto& [name, size] : dims) text += fmt::format("{}{}={}", text.empty() ? "" : ", ", name, size);
  return text;
}

std::string format_seconds(double seconds) {
  if (seconds >= 1) return fmt::format("{:.2f} s", seconds);
  return seconds >= 1e-3 ? fmt::format("{:.2f} ms", seconds * 1e3) : fmt::format("{:.1f} us", seconds * 1e6);
}

std::string format_op(const StepReport& step) {
  if (step.device != "cpu") return fmt::format("{} ({})", step.op, step.device);
  return step.is_tuned ? step.op : step.op + " (plain)";
}

std::string format_nodes(std::span<const std::string> nodes) {
  if (nodes.size() <= 3) return fmt::to_string(fmt::join(std::views::transform(nodes, printable), ", "));
  return fmt::format("{} and {} more", printable(nodes.front()), nodes.size() - 1);
}

std::string_view message_of(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) ? "out of memory" : error.what();
}

int complain(std::string_view message) {
  std::fprintf(stderr, "tilefuse: error: %.*s\n", static_cast<int>(message.size()), message.data());
  return 1;
}

void Table::print() const {
  std::vector<std::string> lines(rows_.size());
  for (size_t column = 0; column < rows_.front().size(); ++column) {
    const auto is_blank = [&](const std::vector<std::string>& row) { return row[column].empty(); };
    if (std::ranges::all_of(std::span(rows_).subspan(1), is_blank)) continue;
    const bool is_right_aligned = rows_.front()[column].starts_with('>');
    const auto cell = [&](size_t row) {
      return std::string_view(rows_[row][column]).substr(row == 0 && is_right_aligned ? 1 : 0);
    };
    size_t width = 0;
    for (size_t row = 0; row < rows_.size(); ++row) width = std::max(width, cell(row).size());
    for (size_t row = 0; row < rows_.size(); ++row) {
      lines[row] += is_right_aligned ? fmt::format("  {:>{}}", cell(row), width)
                                     : fmt::format("  {:<{}}", cell(row), width);
    }
  }
  for (size_t row = 0; row < lines.size(); ++row) {
    fmt::println("{}", lines[row].substr(0, lines[row].find_last_not_of(' ') + 1));
    if (notes_.contains(row)) fmt::println("{:10}{}", "", notes_.at(row));
  }
}

}  // namespace tilefuse::cli
