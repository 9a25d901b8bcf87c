// A route is one row of the result, with the matrix that it picks. The first phase sorts the routes by
// matrix, the second lays their rows out in that order, and the third multiplies each group of rows by its
// matrix, where that lies. So each weight is read once, however many tokens want it.
#include "backend/cpu/matmul/indexed_kernel.h"

#include <fmt/format.h>

#include <numeric>

#include "backend/cpu/vector_program.h"
#include "ir/ops/indexing.h"
#include "ir/ops/matmul.h"

namespace tilefuse::cpu {
namespace {

// Only a run can tell how large a group is, so there is a microkernel for groups of up to each of these
// sizes.
constexpr std::array<int64_t, 4> kGroupSizes{1, kFewRows, 8, 96};
// The epilogue goes row by row, so its rows should be long.
constexpr int64_t kWidestTile = 256;

struct Group {
  int64_t matrix;
  Range places;
};

class IndexedMatMulKernel final : public TiledKernel {
 public:
  IndexedMatMulKernel(const KernelContext& context, const ProductKind& product)
      : TiledKernel(context),
        op_(*context.step.op.as<ir::MatMul>()),
        a_(context, op_.a, op_.left<runtime::ValueId>(context.step.inputs)),
        b_(context, op_.b, op_.right<runtime::ValueId>(context.step.inputs)),
        epilogue_(op_.epilogue, context.simd),
        sides_(context.step.inputs.size() - op_.operand_count()) {
    for (Variant& variant : variants_)
      variant.microkernel = make_microkernel({context.simd, product, &a_, b_});
  }

  void run(const Tile& tile) const override {
    const Routes routes = routes_in(tile);
    if (tile.phase == kSort) return sort(routes);
    if (tile.phase == kPlace) return place(routes, placed_[tile.index], tile);
    const Range cells =
        Range{0, *routes.group_count * columns_.count()}.share(tile.index, work().tiles[kMultiply]);
    for (int64_t cell = cells.begin; cell < cells.begin + cells.size; ++cell)
      multiply(routes, routes.groups[cell / columns_.count()], columns_[cell % columns_.count()], tile);
  }

  std::string describe_tile() const override {
    return fmt::format("an expert's rows x {}{}", columns_.piece, label_);
  }

 private:
  enum Phase : size_t { kSort, kPlace, kMultiply };

  struct Variant {
    std::unique_ptr<Microkernel> microkernel;
    MatMulTiles tiles{};
  };

  struct Routes {
    int64_t* order;   // The route in each place.
    int64_t* starts;  // For each matrix, and one more.
    int64_t* group_count;
    Group* groups;
  };

  Work divide(const ir::Evaluation& tensors) override {
    output_ = tensors.output();
    const ir::Extents& shape = output_.shape;
    batch_ = shape.first(shape.size() - 2);
    rows_ = shape[shape.size() - 2];
    indices_ = op_.indices(tensors.inputs).broadcast_to(batch_);
    std::ranges::transform(tensors.inputs.last(sides_.size()), sides_.begin(),
                           [&](const ir::TensorView& side) { return side.broadcast_to(shape); });
    const ir::Extents& stack = tensors.inputs[1].shape;
    matrices_ = stack[0];
    depth_ = stack[1];
    a_.bind(op_.left(tensors.inputs));
    b_.bind(op_.right(tensors.inputs));
    for (ir::TensorView& view : a_.views()) view = ir::broadcast_batch(view, shape);
    for (ir::TensorView& view : b_.views()) view = ir::broadcast_batch(view, stack);

    const int64_t routes = batch_.product() * rows_;
    const int64_t most_groups = std::min(matrices_, routes) + routes / kGroupSizes.back();
    columns_ = Partition::even(
        stack[2],
        most_groups >= 2 * int64_t{threads()} ? kWidestTile : ceil_div(stack[2], 2 * int64_t{threads()}),
        4 * kPanel);
    columns_.piece = padded(std::min(columns_.piece, kWidestTile));
    placed_ = rows_to_place({{}, routes, 1, depth_}, threads()).rows;

    ScratchLayout scratch;
    scratch.take(epilogue_.scratch_floats());
    sums_offset_ = scratch.take(std::min(routes, kGroupSizes.back()) * columns_.piece);
    int64_t scratch_floats = 0;
    for (size_t size = 0; size < kGroupSizes.size() && (size == 0 || kGroupSizes[size - 1] < routes);
         ++size) {
      auto& [microkernel, tiles] = variants_[size];
      const int64_t rows = std::min(kGroupSizes[size], routes);
      const MicrokernelTraits traits = microkernel->bind({{}, rows, stack[2], depth_, routes});
      tiles = choose_matmul_tiles({1, rows, columns_.piece, depth_}, traits, step().tuning, 1);
      tiles.rows = rows;
      label_ = traits.label;
      ScratchLayout own = scratch;
      routes_offset_ = padded(microkernel->plan(tiles, own).workspace_floats);
      scratch_floats = std::max(scratch_floats, own.size());
    }
    const int64_t words = routes + matrices_ + 2 + most_groups * int64_t{sizeof(Group) / sizeof(int64_t)};
    return {{1, placed_.count(), std::max<int64_t>(most_groups * columns_.count(), 1)},
            scratch_floats,
            routes_offset_ + 2 * words};
  }

  Routes routes_in(const Tile& tile) const {
    auto* order = reinterpret_cast<int64_t*>(tile.workspace + routes_offset_);
    int64_t* starts = order + placed_.extent;
    return {order, starts, starts + matrices_ + 1, reinterpret_cast<Group*>(starts + matrices_ + 2)};
  }

  Grid::Cell cell_of(int64_t route, Range columns) const {
    return {ir::index_at(batch_, route / rows_), {route % rows_, 1}, columns};
  }

  int64_t matrix_of(int64_t route) const {
    const int64_t index =
        reinterpret_cast<const int64_t*>(indices_.data)[indices_.offset_of(cell_of(route, {}).batch)];
    return ir::resolve_index(ir::Scalar::integer(index), matrices_);
  }

  void sort(const Routes& routes) const {
    const std::span starts(routes.starts, matrices_ + 1);
    std::ranges::fill(starts, 0);
    for (int64_t route = 0; route < placed_.extent; ++route) ++starts[matrix_of(route) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    Group* next = routes.groups;
    for (int64_t matrix = 0; matrix < matrices_; ++matrix) {
      const Range own{starts[matrix], starts[matrix + 1] - starts[matrix]};
      const int64_t groups = ceil_div(own.size, kGroupSizes.back());
      for (int64_t group = 0; group < groups; ++group) *next++ = {matrix, own.share(group, groups)};
    }
    *routes.group_count = next - routes.groups;
    for (int64_t route = 0; route < placed_.extent; ++route) routes.order[starts[matrix_of(route)]++] = route;
  }

  void place(const Routes& routes, Range places, const Tile& tile) const {
    for (int64_t place = places.begin; depth_ > 0 && place < places.begin + places.size; ++place) {
      const Grid::Cell cell = cell_of(routes.order[place], {});
      variants_.front().microkernel->place_row(a_.at(cell.batch), cell.rows.begin, place, tile);
    }
  }

  void multiply(const Routes& routes, const Group& group, Range columns, const Tile& tile) const {
    const auto& [microkernel, tiles] =
        variants_[std::ranges::lower_bound(kGroupSizes, group.places.size) - kGroupSizes.begin()];
    float* sums = tile.scratch + sums_offset_;
    const Partition blocks{depth_, tiles.depth};
    const int64_t last = std::max<int64_t>(blocks.count() - 1, 0);  // An empty K still clears the sums.
    for (int64_t column = 0; column < columns.size; column += tiles.columns) {
      const Grid::Cell cell{{group.matrix},
                            group.places,
                            {columns.begin + column, std::min(tiles.columns, columns.size - column)}};
      const int64_t right = cell.columns.begin + tiles.columns;
      for (int64_t index = 0; index <= last; ++index) {
        microkernel->pack(
            {.cell = cell,
             .depth = blocks[index],
             .is_first = index == 0,
             .sums_stride = columns_.piece,
             .next_depth = blocks[index == last ? 0 : index + 1],
             .next_column = index == last && right < columns_.extent ? right : cell.columns.begin},
            tile);
        microkernel->multiply({{0, group.places.size}, sums + column}, tile);
      }
    }
    for (int64_t row = 0; row < group.places.size; ++row) {
      const Grid::Cell cell = cell_of(routes.order[group.places.begin + row], columns);
      epilogue_.run({Matrix::of_floats(sums + row * columns_.piece, 0), sides_, cell}, 1, columns.size,
                    matrix_at(output_, cell), tile.scratch);
    }
  }

  const ir::MatMul& op_;
  Operand a_;
  Operand b_;
  VectorProgram epilogue_;
  std::array<Variant, kGroupSizes.size()> variants_;
  std::string_view label_;

  std::vector<ir::TensorView> sides_;
  ir::TensorView indices_;
  ir::TensorView output_;
  ir::Extents batch_;
  int64_t rows_ = 0;  // For each place in the batch.
  int64_t matrices_ = 0;
  int64_t depth_ = 0;
  Partition placed_;  // Of the routes.
  Partition columns_;
  int64_t sums_offset_ = 0;
  int64_t routes_offset_ = 0;
};

}  // namespace

KernelPointer make_indexed_matmul(const KernelContext& context, const ProductKind& product) {
  return std::make_unique<IndexedMatMulKernel>(context, product);
}

}  // namespace tilefuse::cpu
