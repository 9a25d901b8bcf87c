#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "ir/graph/attributes.h"
#include "ir/graph/axis_map.h"
#include "ir/graph/inference.h"
#include "ir/layout.h"
#include "ir/tensor.h"
#include "support/hash.h"

namespace tilefuse::ir {

// The tensors of one plain evaluation. Any of them may be strided; the outputs are already allocated.
struct Evaluation {
  std::span<const TensorView> inputs;
  std::span<const TensorView> outputs;
  Bindings symbols;

  const TensorView& output() const { return outputs.front(); }
};

// What passes need to know of an op, beyond how it maps axes. The defaults are safe for any op.
struct OpTraits {
  enum class AxisOrder { kRowMajor, kChannelsLast, kSameAsInputs };

  // Every element of the result is a copy of one in the data, whatever its type.
  bool moves_elements = false;
  // For a lookup in input 0 by the indices in input 1, the first axis that they count along.
  std::optional<int64_t> indexed_axis;
  // The order in memory in which the result is fastest to write.
  AxisOrder axis_order = AxisOrder::kRowMajor;
  // The inputs that it writes to, a bit for each. They must be inputs of the model that nothing else reads.
  uint32_t written_inputs = 0;
};

// An op is one struct, in ir/ops/, with these members:
//
//   kName      what plans and printouts call it
//   infer      checks the inputs and the attributes, and gives the types of the outputs
//   evaluate   the plain definition, which may rely on all that `infer` demanded
//
// It may also have:
//
//   fields     calls `visit(name, field)` for each attribute
//   view       if it merely rearranges its input: the same elements without a copy
//   traits     its OpTraits
//   map_axis   links an axis of its result to its inputs, which lets it be sharded and paged: see AxisMap
//   for_part   if its attributes state the result's shape: the op for a part of that, along a mapped axis
//
// It must be listed in op_registry.cc, or its users will not link.
template <class T>
concept OpDefinition = requires(const T op, Inference inference, Evaluation evaluation) {
  { T::kName } -> std::convertible_to<std::string_view>;
  { op.infer(inference) } -> std::same_as<Types>;
  op.evaluate(evaluation);
};

// Tells ops apart without comparing their names.
using OpKind = uint64_t;
template <OpDefinition T>
inline constexpr OpKind kKindOf = hash_text(T::kName);

// Any op, as an immutable value.
class Op {
 public:
  template <OpDefinition T>
  Op(T definition);  // NOLINT(google-explicit-constructor)

  OpKind kind() const { return kind_; }
  std::string_view name() const { return held_->name(); }
  Attributes attributes() const { return held_->attributes(); }
  void evaluate(const Evaluation& evaluation) const { held_->evaluate(evaluation); }
  // Also holds the outputs to the limits on rank and size.
  Types infer(std::span<const Type> inputs, const Origins& origins, Checks& checks) const;

  bool is_view() const { return held_->is_view(); }
  // Where the output lies in the input's buffer, unless only a copy can give it.
  std::optional<Layout> view(const Type& input, const Layout& layout) const {
    return held_->view(input, layout);
  }

  OpTraits traits() const { return held_->traits(); }
  bool writes_to(size_t input) const { return input < 32 && (traits().written_inputs >> input & 1) != 0; }
  // Nothing, unless it maps this axis of its one result.
  std::optional<AxisMap> map_axis(std::span<const Type> inputs, const Shape& result, size_t axis) const;
  // The op that gives a result of the shape `part` from the matching parts of its inputs.
  Op for_part(size_t axis, const Shape& part) const { return held_->for_part(axis, part); }

  // The definition, or null if this is another op.
  template <OpDefinition T>
  const T* as() const {
    return kind_ == kKindOf<T> ? static_cast<const T*>(held_->address) : nullptr;
  }

  friend bool operator==(const Op& a, const Op& b) {
    return a.kind_ == b.kind_ && same_attributes(a.attributes(), b.attributes());
  }

 private:
  struct Interface {
    const void* address = nullptr;  // Of the definition.

    virtual ~Interface() = default;
    virtual std::string_view name() const = 0;
    virtual Attributes attributes() const = 0;
    virtual Types infer(Inference& inference) const = 0;
    virtual void evaluate(const Evaluation& evaluation) const = 0;
    virtual bool is_view() const = 0;
    virtual std::optional<Layout> view(const Type& input, const Layout& layout) const = 0;
    virtual OpTraits traits() const = 0;
    virtual bool map_axis(AxisMap& map) const = 0;
    virtual Op for_part(size_t axis, const Shape& part) const = 0;
  };

  template <class T>
  struct Holder;

  OpKind kind_;
  std::shared_ptr<const Interface> held_;
};

// The inverse of name() and attributes(). An attribute that is left out keeps its default, so ops can
// gain attributes without outdating saved plans. Throws for a name that it does not know.
Op make_op(std::string_view name, const Attributes& attributes);

// Transpose(permutation=[1, 0])
std::string format_as(const Op& op);

}  // namespace tilefuse::ir
