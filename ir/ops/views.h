// Ops that rearrange elements without computing any. All but Copy can be views of their input.
#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// The same elements in the same row-major order. Every size is spelled out: no -1, and 0 means 0.
struct Reshape {
  static constexpr std::string_view kName = "Reshape";
  Shape shape;

  void fields(this auto& self, const auto& visit) { visit("shape", self.shape); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  std::optional<Layout> view(const Type& input, const Layout& layout) const;
  static OpTraits traits() { return {.moves_elements = true}; }
  static bool map_axis(AxisMap& map) { return map.link_in_order(); }
  static Reshape for_part(size_t /*axis*/, const Shape& part) { return {part}; }
};

// Axis i of the output is axis permutation[i] of the input.
struct Transpose {
  static constexpr std::string_view kName = "Transpose";
  Axes permutation;

  void fields(this auto& self, const auto& visit) { visit("permutation", self.permutation); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  std::optional<Layout> view(const Type& input, const Layout& layout) const;
  static OpTraits traits() { return {.moves_elements = true}; }
  bool map_axis(AxisMap& map) const { return map.link(0, permutation[map.axis()]); }
};

// Positions start, start + step, ... along one axis, `count` in all. None may lie outside it.
struct Slice {
  static constexpr std::string_view kName = "Slice";
  int64_t axis = 0;
  Size start;
  Size count;
  int64_t step = 1;

  void fields(this auto& self, const auto& visit) {
    visit("axis", self.axis);
    visit("start", self.start);
    visit("count", self.count);
    visit("step", self.step);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  std::optional<Layout> view(const Type& input, const Layout& layout) const;
  static OpTraits traits() { return {.moves_elements = true}; }
  bool map_axis(AxisMap& map) const {
    return map.axis() == axis ? step == 1 && map.link(0, axis, start) : map.link(0, map.axis());
  }
  Slice for_part(int64_t along, const Shape& part) const {
    return along == axis ? Slice{axis, 0, part[axis]} : *this;
  }
};

// The input broadcast against `shape`, in both directions, as NumPy does for two operands.
struct Broadcast {
  static constexpr std::string_view kName = "Broadcast";
  Shape shape;

  void fields(this auto& self, const auto& visit) { visit("shape", self.shape); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  std::optional<Layout> view(const Type& input, const Layout& layout) const;
  static OpTraits traits() { return {.moves_elements = true}; }
  static bool map_axis(AxisMap& map) { return map.link_broadcasts(); }
  static Broadcast for_part(size_t /*axis*/, const Shape& part) { return {part}; }
};

// Bytes read as codes of at most 8 bits. The last axis grows by the number of codes in a byte.
struct Reinterpret {
  static constexpr std::string_view kName = "Reinterpret";
  ElementType codes = ElementType::kUint8;

  void fields(this auto& self, const auto& visit) { visit("codes", self.codes); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  std::optional<Layout> view(const Type& input, const Layout& layout) const;
  static bool map_axis(AxisMap& map) { return map.from_end() > 0 && map.link(0, map.axis()); }
};

// The input in a buffer of its own. The scheduler adds it where a view will not do.
struct Copy {
  static constexpr std::string_view kName = "Copy";

  Types infer(Inference& inference) const { return {inference.only_input()}; }
  void evaluate(const Evaluation& evaluation) const {
    copy_elements(evaluation.inputs[0], evaluation.output());
  }
};

}  // namespace tilefuse::ir
