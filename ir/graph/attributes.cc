#include "ir/graph/attributes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "support/error.h"
#include "support/hash.h"
#include "support/text.h"

namespace tilefuse::ir {
namespace {

bool same(const auto& a, const auto& b) { return a == b; }
bool same(const double& a, const double& b) {
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
}
bool same(const Reals& a, const Reals& b) {
  return std::ranges::equal(a, b, [](double x, double y) { return same(x, y); });
}
bool same(const Attributes& a, const Attributes& b) { return same_attributes(a, b); }
bool same(const Program& a, const Program& b) {
  return std::ranges::equal(
      a.instructions(), b.instructions(), [](const Instruction& x, const Instruction& y) {
        return x.kind == y.kind && x.type == y.type && x.input == y.input && same(x.literal, y.literal) &&
               x.function == y.function && x.arguments == y.arguments;
      });
}

// The kinds of value that seldom tell two ops apart are left out.
uint64_t hash(const auto& /*value*/) { return 0; }
uint64_t hash(const int64_t& number) { return number; }
uint64_t hash(const double& number) { return std::bit_cast<uint64_t>(number); }
uint64_t hash(const std::string& word) { return hash_text(word); }
uint64_t hash(const Size& size) { return size.hash(); }
template <class T>
uint64_t hash(const std::vector<T>& values) {
  uint64_t total = 0;
  for (const T& value : values) total = hash_combine(total, hash(value));
  return total;
}

std::string text_of(const auto& value) { return fmt::format("{}", value); }
std::string text_of(const double& value) { return fmt::format("{:g}", value); }
std::string text_of(const std::string& word) { return printable(word); }
std::string text_of(const Reals& reals) { return fmt::format("[{:g}]", fmt::join(reals, ", ")); }
std::string text_of(const Attributes& nested) { return fmt::format("({})", format_attributes(nested)); }
std::string text_of(const Axes& axes) { return format_list(axes); }
std::string text_of(const Shape& shape) { return format_shape(shape); }
std::string text_of(const Types& types) { return fmt::format("({})", fmt::join(types, ", ")); }

}  // namespace

bool same_attributes(const Attributes& a, const Attributes& b) {
  return std::ranges::equal(a, b, [](const Attribute& x, const Attribute& y) {
    return x.name == y.name && x.value.index() == y.value.index() &&
           std::visit([&]<class T>(const T& value) { return same(value, std::get<T>(y.value)); }, x.value);
  });
}

uint64_t hash_of(const Attributes& attributes) {
  uint64_t total = 0;
  for (const Attribute& attribute : attributes)
    total = hash_combine(total, std::visit([](const auto& value) { return hash(value); }, attribute.value));
  return total;
}

size_t symbol_count(const Attributes& attributes) {
  size_t count = 0;
  for (const Attribute& attribute : attributes) {
    if (const auto* size = std::get_if<Size>(&attribute.value)) count = std::max(count, size->symbol_count());
    if (const auto* shape = std::get_if<Shape>(&attribute.value))
      count = std::max(count, symbol_count(*shape));
  }
  return count;
}

std::string format_attributes(const Attributes& attributes) {
  std::string text;
  for (const auto& [name, value] : attributes) {
    text += fmt::format("{}{}={}", text.empty() ? "" : ", ", printable(name),
                        std::visit([](const auto& held) { return text_of(held); }, value));
  }
  return text;
}

void refuse_attribute(std::string_view name) {
  fail(ErrorKind::kInvalidModel, "{} is not a known attribute or value", quote(name));
}

void parse(std::string_view name, ElementType& type) {
  const std::optional<ElementType> found = element_type_named(name);
  if (!found) refuse_attribute(name);
  type = *found;
}

void parse(std::string_view name, Function& function) {
  const std::optional<Function> found = function_named(name);
  if (!found) refuse_attribute(name);
  function = *found;
}

}  // namespace tilefuse::ir
