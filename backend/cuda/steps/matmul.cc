// A product takes the first of these that suits it:
//
//   cuBLASLt in FP8      on trial: both operands are FP8 in blocks of 128
//   the Dots kernel      on trial: a few rows of float32, and dense constants
//   the Product kernel   a stack of matrices; quantized weights or dense constants, where that is the faster
//   cuBLASLt             floats, with any quantized operand decoded first
//   a plain loop         the rest
//
// Whatever of the epilogue they cannot apply is a kernel of its own.
#include "backend/cuda/steps/matmul.h"

#include <algorithm>

#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/kernels/products/dots.h"
#include "backend/cuda/steps/fp8.h"
#include "backend/cuda/steps/gemm.h"
#include "backend/cuda/steps/lowering.h"
#include "backend/cuda/steps/packing.h"
#include "backend/cuda/steps/steps.h"
#include "backend/cuda/steps/tiling.h"
#include "backend/cuda/steps/views.h"
#include "ir/ops/rotary.h"

namespace tilefuse::cuda {
namespace {

// Launches the Product kernel for the rows that its problem names.
class TiledProduct {
 public:
  TiledProduct(Encoder& encoder, const ProductProblem& problem, bool is_exact)
      : encoder_(encoder), is_exact_(is_exact) {
    Trials trials = encoder.context().trials;
    trials.split_k &= !is_exact;  // Splits are added in float32.
    launch_ = choose_tiling(problem, encoder.context().gpu, encoder.step().tuning, trials);
  }

  const Tiling& tiling() const { return launch_.tiling; }

  void encode(ProductProblem problem) const {
    problem.tiling = tiling();
    if (tiling().split_shift == 0) return launch(problem);
    const int splits = 1 << tiling().split_shift;
    const Formula epilogue = problem.epilogue;
    const ir::TensorView sums =
        encoder_.scratch(ElementType::kFloat32, {splits * problem.rows, epilogue.columns});
    problem.epilogue = epilogue_of({}, sums.moved(-problem.first_row * epilogue.columns), {});
    launch(problem);
    encoder_.launch(AddSplits{problem.rows * Strip::per_row(epilogue.columns), problem.first_row, splits,
                              problem.rows * epilogue.columns, access_of(sums), epilogue});
  }

 private:
  void launch(const ProductProblem& problem) const {
    const auto entry_for = problem.b.is_bfloat ? product_entry<Bfloat16> : product_entry<Float16>;
    encoder_.launch(entry_for(problem.b, is_exact_, launch_.row_units), problem, launch_.grid);
  }

  Encoder& encoder_;
  bool is_exact_;
  ProductLaunch launch_;
};

class MatMulEncoder {
 public:
  MatMulEncoder(Encoder& encoder, const ir::MatMul& op, size_t input_count, const ir::TensorView& output)
      : encoder_(encoder),
        trials_(encoder.context().trials),
        op_(op),
        output_(output),
        positions_(ir::all_axes(input_count)),
        a_(Weights(encoder, op.a, op.left<int64_t>(positions_)).parts()),
        b_(encoder, op.b, op.right<int64_t>(positions_), op.indexed),
        sides_(encoder.inputs(op.operand_count(), input_count)),
        type_(op.product_type(a_.codes.type)),
        shape_(ir::product_extents(a_.codes.shape,
                                   op.indexed ? picked_shape() : encoder.tensors().inputs[1].shape)) {
    // Sides may stretch the product, and then no thread of it has one element to finish.
    if (shape_.product() == output.count() && shape_.back() == output.shape.back())
      code_ = lower(op.epilogue);
  }

  RowEncoder prepare() {
    if (const auto gemm = trials_.fp8 && !must_tile() ? fp8_gemm_of(encoder_, op_, positions_) : std::nullopt)
      return on_library(*gemm);
    const ElementType activations = op_.rotated ? ElementType::kFloat32 : type_;
    const std::optional<Packed> packed = should_pack() ? b_.pack(activations) : std::nullopt;
    if (packed && op_.indexed) return by_groups(*packed, activations);
    if (packed && trials_.dots && suits_dots(*packed)) return by_dots(*packed);
    if (packed && !prefers_library(activations)) return on_tensor_cores(*packed, activations);

    const ir::TensorView a = op_.rotated ? rotated() : values_of(encoder_, op_.a, a_);
    const ir::TensorView b = packed ? dense_view(*packed) : values_of(encoder_, op_.b, b_.parts());
    const bool suits_library = ir::is_float32_or_half(type_) && b_.depth() > 0 && !op_.indexed;
    return suits_library ? on_library(gemm_of(encoder_, a, b, shape_)) : plainly(a, b);
  }

 private:
  // The shape of the matrices that the indices pick.
  ir::Extents picked_shape() const {
    ir::Extents shape = encoder_.tensors().inputs[op_.indices<int64_t>(positions_)].shape;
    shape.push_back(b_.depth());
    shape.push_back(b_.columns());
    return shape;
  }

  // The indices, with one for each row of the product.
  ir::TensorView indices_by_row() {
    const ir::TensorView indices = encoder_.input(op_.indices<int64_t>(positions_));
    return ir::broadcast_rows(with_axis(with_axis(indices, indices.rank()), indices.rank()), shape_);
  }

  int64_t rows() const { return shape_.first(shape_.size() - 1).product(); }
  bool must_tile() const { return encoder_.step().tuning.tile_rows > 0 || trials_.tiling; }

  bool should_pack() const {
    const bool has_small_a = type_ != ElementType::kInt32 || (op_.a.has_scale && bits_of(a_.codes.type) <= 8);
    return has_small_a && (op_.indexed ? b_.matrices() <= GroupRows::kMostMatrices && rows() <= INT32_MAX
                                       : op_.b.has_scale || b_.is_constant());
  }

  // A warp goes down a whole column, so those must be many for their length.
  bool suits_dots(const Packed& b) const {
    constexpr int64_t kMostDepthPerColumn = 16;
    return b.codec == Codec::kFloat && !must_tile() && row_count(a_.codes) <= Dots::kMostRows &&
           b_.depth() % 4 == 0 && b_.depth() <= kMostDepthPerColumn * b_.columns() && !op_.rotated &&
           has_aligned_rows(coded_of(op_.a, a_));
  }

  // With few rows, the time goes into reading the weights, and a fused epilogue saves a launch. With many,
  // the library is the faster for halves. For float32 it is not, where tensor cores are well over six times
  // as fast as the other units.
  bool prefers_library(ElementType activations) const {
    constexpr int64_t kFewRows = 16;
    constexpr std::array kForDataCentres{80, 90, 100};
    if (must_tile() || (row_count(a_.codes) <= kFewRows && !trials_.library)) return false;
    const bool has_halves = activations == ElementType::kFloat16 || activations == ElementType::kBfloat16;
    if (op_.b.has_scale)
      return has_halves && !op_.a.has_scale && (trials_.library || (trials_.unpack && repays_unpacking()));
    return has_halves || trials_.library || encoder_.step().tuning.allows_tf32 ||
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
    log_choice("dots");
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

  ProductProblem problem_of(const Planes& a, const Packed& b, const Formula& epilogue) const {
    return {.a = a,
            .b = b,
            .b_is_constant = b_.is_constant(),
            .rows = rows(),
            .depth = b_.depth(),
            .epilogue = epilogue};
  }

  RowEncoder on_tensor_cores(const Packed& b, ElementType activations) {
    return with_epilogue([&](const Formula& epilogue) {
      const Planes a = LeftOperand(op_.a, a_, op_.rotated, activations, b).planes(encoder_);
      return [&encoder = encoder_, whole = problem_of(a, b, epilogue),
              is_exact = activations == ElementType::kInt32](Range rows) {
        ProductProblem part = whole;
        part.first_row = rows.begin;
        part.rows = rows.size;
        TiledProduct(encoder, part, is_exact).encode(part);
      };
    });
  }

  // Does all the rows at once.
  RowEncoder by_groups(const Packed& b, ElementType activations) {
    return with_epilogue([&](const Formula& epilogue) {
      const LeftOperand a(op_.a, a_, op_.rotated, activations, b);
      ProductProblem problem = problem_of(a.layout(), b, epilogue);
      problem.groups.matrices = static_cast<int>(b_.matrices());
      const TiledProduct product(encoder_, problem, activations == ElementType::kInt32);
      problem.groups = group_rows(product.tiling());
      problem.a = a.split(encoder_, rows(), problem.groups.sources);
      product.encode(problem);
      return [](Range) {};
    });
  }

  RowGroups group_rows(const Tiling& tiling) {
    const auto integers = [&] { return &at<int>(encoder_.scratch(ElementType::kInt32, {rows()}).data); };
    const RowGroups groups{
        static_cast<int>(b_.matrices()),
        &at<RowGroups::Tile>(encoder_.scratch(tiling.row_tiles * int64_t{sizeof(RowGroups::Tile)})),
        integers(), integers()};
    ir::Extents a_rows = a_.codes.shape;
    a_rows.back() = 1;
    Views views{indices_by_row(),
                ir::broadcast_rows(ir::TensorView::dense(ElementType::kInt32, a_rows, nullptr), shape_)};
    merge_rows(views);
    const GroupRows kernel{groups,
                           static_cast<int>(rows()),
                           tiling.tile_rows,
                           static_cast<int>(tiling.row_tiles),
                           row_axes_of(views[0]),
                           access_of(views[0]),
                           access_of(views[1]),
                           encoder_.faults()};
    encoder_.launch(kernel, {1, kMostThreads, kernel.shared_bytes()});
    return groups;
  }

  RowEncoder on_library(Gemm gemm) {
    log_choice(gemm.a.scales ? "cublaslt_fp8" : "cublaslt");
    gemm.allows_tf32 =
        encoder_.step().tuning.allows_tf32 && gemm.type == ElementType::kFloat32 && !gemm.a.scales;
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
    log_choice("plain_product");
    const ir::TensorView result = encoder_.scratch(type_, shape_);
    const ir::TensorView right = ir::broadcast_batch(op_.indexed ? without_axis(b, 0) : b, shape_);
    const size_t k_axis = right.rank() - 2;
    Views views{ir::broadcast_batch(a, shape_),
                with_axis(without_axis(right, k_axis), k_axis, shape_[k_axis])};
    if (op_.indexed) views.push_back(indices_by_row());
    merge_rows(views);
    const PlainProduct kernel{.count = result.count(),
                              .columns = shape_.back(),
                              .depth = b_.depth(),
                              .b_depth_step = right.strides[k_axis],
                              .axes = row_axes_of(views[0]),
                              .a = access_of(views[0]),
                              .b = access_of(views[1]),
                              .output = elements_of(result),
                              .indices = op_.indexed ? access_of(views.back()) : Access(),
                              .matrices = b_.matrices(),
                              .matrix_step = b.strides[0],
                              .faults = encoder_.faults()};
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
  const Trials& trials_;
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
