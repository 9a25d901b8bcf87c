#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "ir/attributes.h"
#include "ir/inference.h"
#include "ir/layout.h"
#include "ir/tensor.h"

namespace tilefuse::ir {

// The tensors of one plain evaluation. Any of them may be strided; the outputs are already allocated.
struct Evaluation {
  std::span<const TensorView> inputs;
  std::span<const TensorView> outputs;
  Bindings symbols;

  const TensorView& output() const { return outputs.front(); }
};

// An op is one struct, in ir/ops/:
//
//   kName        what plans and printouts call it
//   fields       calls `visit(name, field)` for each attribute; may be left out if there are none
//   infer        checks the inputs and the attributes, and gives the types of the outputs
//   evaluate     the plain definition, which may rely on all that `infer` demanded
//   view         only for ops that merely rearrange their input: the same elements without a copy
template <class T>
concept OpDefinition = requires(const T op, Inference inference, Evaluation evaluation) {
  { T::kName } -> std::convertible_to<std::string_view>;
  { op.infer(inference) } -> std::same_as<Types>;
  op.evaluate(evaluation);
};

// Any op, as an immutable value.
class Op {
 public:
  template <OpDefinition T>
  Op(T definition)  // NOLINT(google-explicit-constructor)
      : held_(std::make_shared<const Holder<T>>(std::move(definition))) {}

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

  // The definition, or null if this is another op.
  template <OpDefinition T>
  const T* as() const {
    return name() == T::kName ? &static_cast<const Holder<T>&>(*held_).definition : nullptr;
  }

  friend bool operator==(const Op& a, const Op& b) {
    return a.name() == b.name() && same_attributes(a.attributes(), b.attributes());
  }

 private:
  struct Interface {
    virtual ~Interface() = default;
    virtual std::string_view name() const = 0;
    virtual Attributes attributes() const = 0;
    virtual Types infer(Inference& inference) const = 0;
    virtual void evaluate(const Evaluation& evaluation) const = 0;
    virtual bool is_view() const = 0;
    virtual std::optional<Layout> view(const Type& input, const Layout& layout) const = 0;
  };

  template <class T>
  struct Holder;

  std::shared_ptr<const Interface> held_;
};

template <class T, class Visit>
void for_each_field(T& definition, const Visit& visit) {
  if constexpr (requires { definition.fields(visit); }) definition.fields(visit);
}

template <class T>
struct Op::Holder final : Interface {
  static constexpr bool kIsView = requires { &T::view; };

  explicit Holder(T held) : definition(std::move(held)) {}

  std::string_view name() const override { return T::kName; }
  Types infer(Inference& inference) const override { return definition.infer(inference); }
  void evaluate(const Evaluation& evaluation) const override { definition.evaluate(evaluation); }
  bool is_view() const override { return kIsView; }

  Attributes attributes() const override {
    Attributes all;
    for_each_field(definition, [&](std::string_view field_name, const auto& field) {
      all.push_back({std::string(field_name), to_attribute(field)});
    });
    return all;
  }

  std::optional<Layout> view([[maybe_unused]] const Type& input,
                             [[maybe_unused]] const Layout& layout) const override {
    if constexpr (kIsView) return definition.view(input, layout);
    return std::nullopt;
  }

  T definition;
};

// The inverse of name() and attributes(). An attribute that is left out keeps its default, so ops can
// gain attributes without outdating saved plans. Throws for a name that it does not know.
Op make_op(std::string_view name, const Attributes& attributes);

// Transpose(permutation=[1, 0])
std::string format_as(const Op& op);

}  // namespace tilefuse::ir
