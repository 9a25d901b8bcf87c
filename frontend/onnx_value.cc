#include "frontend/onnx_value.h"

#include <array>
#include <ranges>

#include "support/error.h"

namespace tilefuse::frontend {

CommonShape CommonShape::of(const ir::Shape& shape) {
  return {false, std::ranges::to<Sizes>(shape | std::views::transform(&ir::Size::constant))};
}

CommonShape CommonShape::joined(const CommonShape& other) const {
  if (is_of_nothing || other.is_of_nothing) return is_of_nothing ? other : *this;
  if (!sizes || !other.sizes || sizes->size() != other.sizes->size()) return {false};
  Sizes both;
  for (const auto [a, b] : std::views::zip(*sizes, *other.sizes)) both.push_back(a == b ? a : std::nullopt);
  return {false, both};
}

bool is_omitted(const OnnxValue& value) {
  const auto* tensor = std::get_if<ir::Value*>(&value);
  return tensor && !*tensor;
}

std::string_view kind_of(const OnnxValue& value) {
  constexpr std::array kNames{"a tensor of numbers", "a tensor of strings", "a sequence of maps",
                              "a sequence", "an optional"};
  return kNames[value.index()];
}

Sequence* sequence_in(OnnxValue& value) {
  auto* optional = std::get_if<Optional>(&value);
  return optional ? &optional->content : std::get_if<Sequence>(&value);
}

OnnxValues with_tensors(OnnxValues values, const std::function<ir::Value*(ir::Value*)>& replacement) {
  const auto replace = [&](ir::Value*& tensor) { tensor = tensor ? replacement(tensor) : nullptr; };
  for (OnnxValue& value : values) {
    if (auto* tensor = std::get_if<ir::Value*>(&value)) replace(*tensor);
    if (auto* text = std::get_if<Text>(&value)) replace(text->ids);
    if (auto* maps = std::get_if<Maps>(&value)) replace(maps->values);
    if (auto* optional = std::get_if<Optional>(&value)) replace(optional->is_present);
    Sequence* sequence = sequence_in(value);
    if (!sequence) continue;
    for (Sequence::Part& part : sequence->parts) {
      auto* packed = std::get_if<Packed>(&part);
      replace(packed ? packed->data : std::get<ir::Value*>(part));
      if (packed) replace(packed->index);
    }
  }
  return values;
}

OnnxValues with_tensors(OnnxValues values, std::span<ir::Value* const> tensors) {
  size_t next = 0;
  return with_tensors(std::move(values), [&](ir::Value*) { return tensors[next++]; });
}

ir::Values tensors_in(const OnnxValues& values) {
  ir::Values tensors;
  with_tensors(values, [&](ir::Value* tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

ir::Value* as_tensor(const OnnxValue& value, std::string_view role) {
  if (const auto* tensor = std::get_if<ir::Value*>(&value)) return *tensor;
  if (std::holds_alternative<Text>(value))
    fail(ErrorKind::kUnsupported, "strings are not supported as {}", role);
  fail(ErrorKind::kInvalidModel, "{} is {}, but must be a tensor", role, kind_of(value));
}

ir::Values as_tensors(const OnnxValues& values, std::string_view role) {
  ir::Values tensors;
  for (const OnnxValue& value : values) tensors.push_back(as_tensor(value, role));
  return tensors;
}

}  // namespace tilefuse::frontend
