// Every op, by name. The names and attributes here are part of the plan format: see docs/plan-format.md.
#include "ir/ops/attention.h"
#include "ir/ops/collective.h"
#include "ir/ops/control.h"
#include "ir/ops/convolution.h"
#include "ir/ops/custom.h"
#include "ir/ops/determinant.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/fourier.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/interpolate.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/linear_attention.h"
#include "ir/ops/matmul.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/quantized.h"
#include "ir/ops/random.h"
#include "ir/ops/recurrent_state.h"
#include "ir/ops/reductions.h"
#include "ir/ops/roi_align.h"
#include "ir/ops/roi_pool.h"
#include "ir/ops/rotary.h"
#include "ir/ops/selection.h"
#include "ir/ops/spatial.h"
#include "ir/ops/transfer.h"
#include "ir/ops/tree_ensemble.h"
#include "ir/ops/views.h"
#include "support/error.h"
#include "support/text.h"

// clang-format off
#define TILEFUSE_FOR_EACH_OP(X) \
  X(AdvanceStep) X(AllGather) X(AllReduce) X(Append) X(Attention) X(Broadcast) X(Concat) X(Conv) X(Copy) \
  X(CumulativeProduct) X(CumulativeSum) X(Custom) X(Dequantize) X(Determinant) X(Download) X(Elementwise) \
  X(Fourier) X(Gather) X(GatherElements) X(GatherNd) X(If) X(Interpolate) X(Iota) X(LinearAttention) \
  X(Lookup) X(Loop) X(Map) X(MatMul) X(MatMulAllReduce) X(Measure) X(Normalize) X(Pad) X(PagedAttention) \
  X(Pool) X(Random) X(Reduce) X(Reinterpret) X(Reshape) X(Resize) X(RoiAlign) X(RoiPool) X(Rotary) \
  X(RowOrder) X(ScatterNd) X(Sizes) X(Slice) X(Softmax) X(StatefulConv) X(StatefulLinearAttention) \
  X(SuppressBoxes) X(TopPositions) X(Transpose) X(TreeEnsemble) X(TruePositions) X(Upload)
// clang-format on

namespace tilefuse::ir {

template <class T, class Visit>
void for_each_field(T& definition, const Visit& visit) {
  if constexpr (requires { definition.fields(visit); }) definition.fields(visit);
}

template <class T>
struct Op::Holder final : Interface {
  static constexpr bool kIsView = requires { &T::view; };

  explicit Holder(T held) : definition(std::move(held)) { address = &definition; }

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

  OpTraits traits() const override {
    if constexpr (requires { &T::traits; }) return definition.traits();
    return {};
  }

  bool map_axis([[maybe_unused]] AxisMap& map) const override {
    if constexpr (requires { &T::map_axis; }) return definition.map_axis(map);
    return false;
  }

  Op for_part([[maybe_unused]] size_t axis, [[maybe_unused]] const Shape& part) const override {
    if constexpr (requires { &T::for_part; }) return definition.for_part(axis, part);
    return definition;
  }

  T definition;
};

// Defined here, so that each op's Holder is compiled once, and not in every file that makes the op.
template <OpDefinition T>
Op::Op(T definition) : kind_(kKindOf<T>), held_(std::make_shared<const Holder<T>>(std::move(definition))) {}

#define TILEFUSE_INSTANTIATE(T) template Op::Op(T);
TILEFUSE_FOR_EACH_OP(TILEFUSE_INSTANTIATE)

namespace {

template <class T>
Op build(const Attributes& attributes) {
  T definition;
  for (const Attribute& attribute : attributes) {
    bool known = false;
    for_each_field(definition, [&](std::string_view name, auto& field) {
      if (name != attribute.name) return;
      from_attribute(attribute, field);
      known = true;
    });
    if (!known) refuse_attribute(attribute.name);
  }
  return definition;
}

struct Entry {
  std::string_view name;
  OpKind kind;
  Op (*build)(const Attributes&);
};

#define TILEFUSE_ENTRY(T) Entry{T::kName, kKindOf<T>, build<T>},  // NOLINT(bugprone-macro-parentheses)
constexpr std::array kEntries{TILEFUSE_FOR_EACH_OP(TILEFUSE_ENTRY)};
static_assert(std::ranges::all_of(kEntries, [](const Entry& entry) {
  return std::ranges::count(kEntries, entry.kind, &Entry::kind) == 1;
}));

}  // namespace

Op make_op(std::string_view name, const Attributes& attributes) {
  const auto* entry = std::ranges::find(kEntries, name, &Entry::name);
  if (entry == kEntries.end()) fail(ErrorKind::kUnsupported, "there is no op {}", quote(name));
  return entry->build(attributes);
}

}  // namespace tilefuse::ir
