// Ops that assemble a tensor from parts of others. A negative index counts from the end of its axis;
// one out of range is an error.
#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// The inputs one after another along `axis`.
struct Concat {
  static constexpr std::string_view kName = "Concat";
  int64_t axis = 0;

  void fields(this auto& self, const auto& visit) { visit("axis", self.axis); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static OpTraits traits() {
    return {.moves_elements = true, .axis_order = OpTraits::AxisOrder::kSameAsInputs};
  }
  bool map_axis(AxisMap& map) const { return map.axis() != axis && map.link_broadcasts(); }
};

// output[i..., j..., k...] = data[i..., indices[j...], k...], with `axis` axes in i.
struct Gather {
  static constexpr std::string_view kName = "Gather";
  int64_t axis = 0;

  void fields(this auto& self, const auto& visit) { visit("axis", self.axis); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  OpTraits traits() const { return {.moves_elements = true, .indexed_axis = axis}; }
  bool map_axis(AxisMap& map) const;
};

// output[i..., j, k...] = data[i..., indices[i..., j, k...], k...], with `axis` axes in i.
struct GatherElements {
  static constexpr std::string_view kName = "GatherElements";
  int64_t axis = 0;

  void fields(this auto& self, const auto& visit) { visit("axis", self.axis); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  OpTraits traits() const { return {.indexed_axis = axis}; }
  bool map_axis(AxisMap& map) const {
    return map.link(1, map.axis()) && (map.axis() == axis || map.link(0, map.axis()));
  }
};

// output[b..., j..., k...] = data[b..., indices[b..., j..., :], k...], with `batch_axes` axes in b.
struct GatherNd {
  static constexpr std::string_view kName = "GatherNd";
  int64_t batch_axes = 0;

  void fields(this auto& self, const auto& visit) { visit("batch_axes", self.batch_axes); }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  OpTraits traits() const { return {.indexed_axis = batch_axes}; }
  bool map_axis(AxisMap& map) const;
};

// From (data, indices, updates): the data, with updates[j..., k...] at [indices[j..., :], k...], in order.
struct ScatterNd {
  static constexpr std::string_view kName = "ScatterNd";
  // Of the old element and the update. A cast just takes the update.
  Function combine = Function::kCast;

  void fields(this auto& self, const auto& visit) { visit("combine", self.combine); }

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
};

// The position that `index` names in an axis of `size`. Throws kInvalidArgument if there is none.
int64_t resolve_index(Scalar index, int64_t size);
[[noreturn]] void refuse_index(Integer index, int64_t size);

}  // namespace tilefuse::ir
