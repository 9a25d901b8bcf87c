// Every op, by name. The names and attributes here are part of the plan format: see docs/plan-format.md.
#include "ir/ops/attention.h"
#include "ir/ops/collective.h"
#include "ir/ops/control.h"
#include "ir/ops/convolution.h"
#include "ir/ops/custom.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/matmul.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/quantized.h"
#include "ir/ops/random.h"
#include "ir/ops/reductions.h"
#include "ir/ops/roi_align.h"
#include "ir/ops/rotary.h"
#include "ir/ops/selection.h"
#include "ir/ops/spatial.h"
#include "ir/ops/transfer.h"
#include "ir/ops/views.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::ir {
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

template <class... Ops>
constexpr std::array kEntriesOf{Entry{Ops::kName, kKindOf<Ops>, build<Ops>}...};

constexpr auto kEntries =
    kEntriesOf<AdvanceStep, AllGather, AllReduce, Append, Attention, Broadcast, Concat, Conv, Copy,
               CumulativeProduct, CumulativeSum, Custom, Dequantize, Download, Elementwise, Gather,
               GatherElements, GatherNd, If, Iota, Lookup, Loop, Map, MatMul, MatMulAllReduce, Measure,
               Normalize, Pad, PagedAttention, Pool, Random, Reduce, Reinterpret, Reshape, Resize, RoiAlign,
               Rotary, RowOrder, ScatterNd, Sizes, Slice, Softmax, SuppressBoxes, TopPositions, Transpose,
               TruePositions, Upload>;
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
