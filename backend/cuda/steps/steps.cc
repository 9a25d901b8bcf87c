#include "backend/cuda/steps/steps.h"

#include <algorithm>

#include "backend/cuda/kernels/recurrent.h"
#include "backend/cuda/kernels/spatial.h"
#include "backend/cuda/steps/lowering.h"
#include "ir/ops/attention.h"
#include "ir/ops/collective.h"
#include "ir/ops/convolution.h"
#include "ir/ops/elementwise.h"
#include "ir/ops/generators.h"
#include "ir/ops/indexing.h"
#include "ir/ops/kv_cache.h"
#include "ir/ops/linear_attention.h"
#include "ir/ops/paged_attention.h"
#include "ir/ops/quantized.h"
#include "ir/ops/recurrent_state.h"
#include "ir/ops/rotary.h"
#include "ir/ops/selection.h"
#include "ir/ops/spatial.h"
#include "ir/ops/views.h"

namespace tilefuse::cuda {
namespace {

using enum runtime::Affinity;
using ir::is_float32_or_half;

bool always(const StepTypes& /*types*/) { return true; }
// Two threads cannot write to one byte.
bool writes_bytes(const StepTypes& types) { return !ir::is_sub_byte(types.output.element); }
bool reads_floats(const StepTypes& types) {
  return is_float32_or_half(types.inputs[0].element) && writes_bytes(types);
}

bool takes_attention(const StepTypes& types) {
  return reads_floats(types) && is_float32_or_half(types.inputs[2].element) &&
         lower(types.op.as<ir::Attention>()->scores);
}

// If not, it runs on the host, and its pools lie there.
bool takes_paged_attention(const StepTypes& types) {
  const ir::PagedAttention& op = *types.op.as<ir::PagedAttention>();
  return !op.has_rotary && is_float32_or_half(types.inputs[ir::PagedAttention::kKeyPool].element) &&
         lower(op.scores);
}

bool takes_matmul(const StepTypes& types) {
  return writes_bytes(types) && types.op.as<ir::MatMul>()->prologue.empty();
}

bool takes_matmul_all_reduce(const StepTypes& types) {
  return types.op.as<ir::MatMulAllReduce>()->matmul.prologue.empty();
}

bool takes_linear_attention(const StepTypes& types) {
  const ir::Type& state = types.inputs[0];
  return state.element == ElementType::kFloat32 &&
         ir::always_at_most(state.shape[2], AttendLinearly::kMostDepth);
}

bool takes_conv(const StepTypes& types) {
  const ir::Conv& op = *types.op.as<ir::Conv>();
  return writes_bytes(types) && is_float32_or_half(op.product_type(types.inputs[1].element)) &&
         !op.transposed && op.window.size() <= PlainConvolution::kMostAxes;
}

bool takes_pool(const StepTypes& types) {
  return reads_floats(types) && types.op.as<ir::Pool>()->pooling != ir::Pooling::kArgMax;
}

bool takes_sizes(const StepTypes& types) {
  return writes_bytes(types) && types.op.as<ir::Sizes>()->elements.size() <= Enumerate::kMaxListed;
}

// Each position takes a pass over the row.
bool takes_top_positions(const StepTypes& types) {
  constexpr int64_t kMostPasses = 64;
  return reads_floats(types) && ir::always_at_most(types.output.shape.back(), kMostPasses);
}

constexpr std::array kKinds{
    StepKind{ir::AdvanceStep::kName, kLight, always, encode_advance_step},
    StepKind{ir::AllGather::kName, kHeavy, always, encode_all_gather},
    StepKind{ir::AllReduce::kName, kHeavy, always, encode_all_reduce},
    StepKind{ir::Attention::kName, kHeavy, takes_attention, encode_attention},
    StepKind{ir::Concat::kName, kLight, writes_bytes, encode_concat},
    StepKind{ir::Conv::kName, kHeavy, takes_conv, encode_conv, &Trials::cudnn},
    StepKind{ir::Copy::kName, kLight, always, encode_copy},
    StepKind{ir::Dequantize::kName, kLight, always, encode_dequantize},
    StepKind{ir::Elementwise::kName, kLight, writes_bytes, encode_map},
    StepKind{ir::Gather::kName, kLight, writes_bytes, encode_gather},
    StepKind{ir::GatherElements::kName, kLight, writes_bytes, encode_gather_elements},
    StepKind{ir::GatherNd::kName, kLight, writes_bytes, encode_gather_nd},
    StepKind{ir::Iota::kName, kLight, always, encode_enumeration},
    StepKind{ir::LinearAttention::kName, kHeavy, takes_linear_attention, encode_linear_attention},
    StepKind{ir::Lookup::kName, kLight, always, encode_lookup},
    StepKind{ir::Map::kName, kLight, writes_bytes, encode_map},
    StepKind{ir::MatMul::kName, kHeavy, takes_matmul, encode_matmul},
    StepKind{ir::MatMulAllReduce::kName, kHeavy, takes_matmul_all_reduce, encode_all_reduce},
    StepKind{ir::Normalize::kName, kLight, reads_floats, encode_normalize},
    StepKind{ir::PagedAttention::kName, kHeavy, takes_paged_attention, encode_paged_attention},
    StepKind{ir::Pool::kName, kLight, takes_pool, encode_pool, &Trials::cudnn},
    StepKind{ir::Reduce::kName, kLight, reads_floats, encode_reduce},
    StepKind{ir::Rotary::kName, kLight, reads_floats, encode_rotary},
    StepKind{ir::Sizes::kName, kLight, takes_sizes, encode_enumeration},
    StepKind{ir::Softmax::kName, kLight, reads_floats, encode_softmax},
    StepKind{ir::StatefulConv::kName, kHeavy, always, encode_stateful_conv},
    StepKind{ir::StatefulLinearAttention::kName, kHeavy, takes_linear_attention,
             encode_stateful_linear_attention},
    StepKind{ir::TopPositions::kName, kLight, takes_top_positions, encode_top_positions},
};

}  // namespace

const StepKind* kind_of(const ir::Op& op) {
  const auto* found = std::ranges::find(kKinds, op.name(), &StepKind::op);
  return found == kKinds.end() ? nullptr : found;
}

}  // namespace tilefuse::cuda
