// A product takes the first of these that suits it:
//
//   the Dots kernel      a few rows of float32, and dense constants
//   the Product kernel   one matrix of quantized weights or dense constants, where that is the faster
//   cuBLASLt             floats, with any quantized operand decoded first
//   a plain loop         the rest
//
// Whatever of the epilogue they cannot apply is a kernel of its own.
#include "backend/cuda/steps/matmul.h"

#include <algorithm>

#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/kernels/products/dots.h"
#include "backend/cuda/steps/gemm.h"
#include "backend/cuda/steps/lowering.h"
#include "backend/cuda/steps/packing.h"
#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/tiling.h"
#include "backend/cuda/steps/views.h"

namespace tilefuse::cuda {
namespace {

class MatMulEncoder {
 public:
  MatMulEncoder(Encoder& encoder, const ir::MatMul& op, size_t input_count, const ir::TensorView& output)
      : encoder_(encoder),
        op_(op),
        output_(output),
        positions_(ir::all_axes(input_count)),
        a_(Weights(encoder, op.a, op.left<int64_t>(positions_)).parts()),
        b_(encoder, op.b, op.right<int64_t>(positions_)),
        sides_(encoder.inputs(op.operand_count(), input_count)),
        type_(op.product_type(a_.codes.type)),
        shape_(ir::product_extents(a_.codes.shape, encoder.tensors().inputs[1].shape)) {
    // Sides may stretch the product, and then no thread of it has one element to finish.
    if (shape_.product() == output.count() && shape_.back() == output.shape.back())
      code_ = lower(op.epilogue);
  }

  RowEncoder prepare() {
    const ElementType activations = op_.rotated ? ElementType::kFloat32 : type_;
    const bool has_small_a = type_ != ElementType::kInt32 || (op_.a.has_scale && bits_of(a_.codes.type) <= 8);
    const std::optional<Packed> packed =
        has_small_a && (op_.b.has_scale || b_.is_constant()) ? b_.pack(activations) : std::nullopt;
    if (packed && suits_dots(*packed)) return by_dots(*packed);
    if (packed && !prefers_library(activations)) return on_tensor_cores(*packed, activations);

    const ir::TensorView a = op_.rotated ? rotated() : values_of(op_.a, a_);
    const ir::TensorView b = packed ? dense_view(*packed) : values_of(op_.b, b_.parts());
    return ir::is_float32_or_half(type_) && b_.depth() > 0 ? on_library(a, b) : plainly(a, b);
  }

 private:
  bool has_given_tile() const { return encoder_.step().tuning.tile_rows > 0; }

  // A warp goes down a whole column, so those must be many for their length.
  bool suits_dots(const Packed& b) const {
    constexpr int64_t kMostDepthPerColumn = 16;
    return b.codec == Codec::kFloat && !has_given_tile() && row_count(a_.codes) <= Dots::kMostRows &&
           b_.depth() % 4 == 0 && b_.depth() <= kMostDepthPerColumn * b_.columns() && !op_.rotated &&
           has_aligned_rows(coded_of(op_.a, a_));
  }

  // With few rows, the time goes into reading the weights, and a fused epilogue saves a launch. With many,
  // the library is the faster for halves. For float32 it is not, where tensor cores are well over six times
  // as fast as the other units.
  bool prefers_library(ElementType activations) const {
    constexpr int64_t kFewRows = 16;
    constexpr std::array kForDataCentres{80, 90, 100};
    if (has_given_tile() || row_count(a_.codes) <= kFewRows) return false;
    const bool has_halves = activations == ElementType::kFloat16 || activations == ElementType::kBfloat16;
    if (op_.b.has_scale) return has_halves && !op_.a.has_scale && repays_unpacking();
    return has_halves || encoder_.step().tuning.allows_tf32 ||
           !std::ranges::contains(kForDataCentres, encoder_.context().gpu.capability);
  }

  // The library multiplies over three times as fast, but only after a pass over the weights and its launch.
  bool repays_unpacking() const {
    constexpr int64_t kLeastRows = 256;
    constexpr int64_t kLeastWork = 1 << 23;    // Multiply-adds for each multiprocessor: about 10 µs.
    constexpr int64_t kMostWeights = 1 << 28;  // They take scratch memory.
    const int64_t rows = row_count(a_.codes);
    const int64_t weights = b_.depth() * b_.columns();
    return rows >= kLeastRows && weights <= kMostWeights &&
           weights >= kLeastWork * encoder_.context().gpu.multiprocessors / rows;
  }

  // `prepare` is given the epilogue of its kernel.
  RowEncoder with_epilogue(const std::function<RowEncoder(const Formula&)>& prepare) {
    if (code_) return prepare(epilogue_of(*code_, output_, sides_));
    const ir::TensorView result = encoder_.scratch(type_, shape_);
    return then_epilogue(prepare(epilogue_of({}, result, {})), result);
  }

  RowEncoder by_dots(const Packed& b) {
    const Access a = coded_of(op_.a, a_).codes;
    return with_epilogue([&](const Formula& epilogue) {
      const Dots whole{.a = a.data,
                       .a_line_bytes = a.strides[0] * 4,
                       .b = b,
                       .words = static_cast<int>(b_.depth() / 4),
                       .epilogue = epilogue};
      return [&encoder = encoder_, whole](Range rows) {
        Dots part = whole;
        part.first_row = rows.begin;
        part.rows = static_cast<int>(rows.size);
        encoder.launch(part, {Strip::per_row(part.epilogue.columns), kMostThreads, Dots::kSharedBytes});
      };
    });
  }

  RowEncoder on_tensor_cores(const Packed& b, ElementType activations) {
    return with_epilogue([&](const Formula& epilogue) {
      const ProductProblem whole{.a = split_into_planes(encoder_, op_.a, a_, op_.rotated, activations, b),
                                 .b = b,
                                 .b_is_constant = b_.is_constant(),
                                 .depth = b_.depth(),
                                 .epilogue = epilogue};
      return [&encoder = encoder_, whole, is_exact = activations == ElementType::kInt32](Range rows) {
        ProductProblem part = whole;
        part.first_row = rows.begin;
        part.rows = rows.size;
        const ProductLaunch launch = choose_tiling(part, encoder.context().gpu, encoder.step().tuning);
        part.tiling = launch.tiling;
        const auto entry_for = part.b.is_bfloat ? product_entry<Bfloat16> : product_entry<Float16>;
        encoder.launch(entry_for(part.b, is_exact, launch.row_units), part, launch.grid);
      };
    });
  }

  RowEncoder on_library(const ir::TensorView& a, const ir::TensorView& b) {
    Gemm gemm = gemm_of(encoder_, a, b, shape_);
    gemm.allows_tf32 = encoder_.step().tuning.allows_tf32 && a.type == ElementType::kFloat32;
    const bool is_in_place = code_ && output_.type == gemm.type && output_.is_dense();
    const ir::TensorView result = is_in_place ? output_ : encoder_.scratch(gemm.type, shape_);
    gemm.result = result.data;
    const auto rest =
        is_in_place ? take_additions(gemm, *code_, sides_, output_) : std::span<const Operation>();
    const auto multiply = [&encoder = encoder_, gemm](Range rows) {
      if (const std::optional<Gemm> part = part_of(gemm, rows.begin, rows.size))
        encoder.add(encoder.context().blas().prepare(*part, encoder.stream()));
    };
    if (!is_in_place) return then_epilogue(multiply, result);
    if (rest.empty()) return multiply;

    multiply({0, row_count(output_)});
    Code code{static_cast<int>(rest.size())};
    std::ranges::copy(rest, code.operations);
    const Formula formula = epilogue_of(code, output_, sides_);
    encoder_.launch(MapLanes{row_count(output_) * Strip::per_row(formula.columns), formula});
    return [](Range) {};
  }

  RowEncoder plainly(const ir::TensorView& a, const ir::TensorView& b) {
    const ir::TensorView result = encoder_.scratch(type_, shape_);
    const ir::TensorView right = ir::broadcast_batch(b, shape_);
    const size_t k_axis = right.rank() - 2;
    Views views{ir::broadcast_batch(a, shape_),
                with_axis(without_axis(right, k_axis), k_axis, shape_[k_axis])};
    merge_rows(views);
    const PlainProduct kernel{result.count(),        shape_.back(),         b_.depth(),
                              right.strides[k_axis], row_axes_of(views[0]), access_of(views[0]),
                              access_of(views[1]),   elements_of(result)};
    return then_epilogue([&encoder = encoder_, kernel](Range) { encoder.launch(kernel); }, result);
  }

  // Does all the rows at once.
  RowEncoder then_epilogue(const RowEncoder& multiply, const ir::TensorView& result) {
    multiply({0, row_count(result)});
    Views inputs{result};
    inputs.insert(inputs.end(), sides_.begin(), sides_.end());
    map(encoder_, op_.epilogue, inputs, output_);
    return [](Range) {};
  }

  ir::TensorView values_of(const ir::Encoding& encoding, const ir::QuantizedTensor<ir::TensorView>& parts) {
    if (!encoding.has_scale) return parts.codes;
    const ir::TensorView values = encoder_.scratch(encoding.decoded, parts.codes.shape);
    dequantize(encoder_, encoding, parts, values);
    return values;
  }

  ir::TensorView rotated() {
    const ir::TensorView values = encoder_.scratch(type_, a_.codes.shape);
    rotate(encoder_, op_.a, a_, values);
    return values;
  }

  ir::TensorView dense_view(const Packed& packed) {
    const Packed dense = is_dense(packed.codec) ? packed : unpack(encoder_, packed, b_.columns());
    return {type_, {b_.depth(), b_.columns()}, {1, dense.line_bytes / ir::bytes_of(type_)}, dense.data};
  }

  Encoder& encoder_;
  const ir::MatMul& op_;
  const ir::TensorView& output_;
  ir::Axes positions_;
  ir::QuantizedTensor<ir::TensorView> a_;
  Weights b_;
  Views sides_;
  ElementType type_;
  ir::Extents shape_;
  std::optional<Code> code_;  // If the epilogue can be part of the product's kernel.
};

}  // namespace

RowEncoder prepare_matmul(Encoder& encoder, const ir::MatMul& op, size_t input_count,
                          const ir::TensorView& output) {
  return MatMulEncoder(encoder, op, input_count, output).prepare();
}

void encode_matmul(Encoder& encoder) {
  const runtime::Step& step = encoder.step();
  prepare_matmul(encoder, *step.op.as<ir::MatMul>(), step.inputs.size(),
                 encoder.output())({0, row_count(encoder.output())});
}

}  // namespace tilefuse::cuda
