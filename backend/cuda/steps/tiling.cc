#include "backend/cuda/steps/tiling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <ranges>

#include "support/error.h"

namespace tilefuse::cuda {
namespace {

constexpr int kWarps = kMostThreads / kWarp;
constexpr int kWord = sizeof(Words);

struct Shape {
  int row_units;
  int column_units;
  int stages;

  template <class Tile>
  static constexpr Shape of() {
    return {Tile::kRows, Tile::kColumns, Tile::kStages};
  }
};

// The padding puts the eight lines that are read at once in different banks.
LineCopy going_down(int bytes, int padding, int64_t line_bytes) {
  const int shift = std::countr_zero<unsigned>(bytes / kWord);
  const int lines = kMostThreads >> shift;
  return {bytes, bytes + padding, shift, true, lines * (bytes + padding), lines * line_bytes};
}

LineCopy going_along(int bytes, int lines) {
  const int shift = std::countr_zero<unsigned>(kMostThreads / lines);
  return {bytes, bytes, shift, false, kWord << shift, kWord << shift};
}

ProductLaunch arrange(const ProductProblem& problem, const Shape& shape, int row_shift, int column_shift,
                      int run) {
  const Packed& b = problem.b;
  Tiling t{.row_shift = row_shift,
           .column_shift = column_shift,
           .depth_warps = kWarps >> (row_shift + column_shift),
           .run = run,
           .tile_rows = shape.row_units * 8 << row_shift,
           .tile_columns = shape.column_units * kRecordColumns << column_shift};
  t.stage_records = t.depth_warps * run;
  t.row_tiles = ceil_div(problem.rows, t.tile_rows);
  t.column_tiles = ceil_div(problem.epilogue.columns, t.tile_columns);
  const int rows =
      shape.row_units == 1 ? static_cast<int>(std::min<int64_t>(t.tile_rows, problem.rows)) : t.tile_rows;
  const int lines = is_dense(b.codec) ? t.tile_columns : t.tile_columns / kRecordColumns;
  const int piece = t.stage_records * b.record_bytes;
  t.a = going_down(t.stage_records * kRecordDepth * 2, kWord, problem.a.line_bytes);
  t.b = is_dense(b.codec) ? going_down(piece, b.codec == Codec::kFloat ? 2 * kWord : kWord, b.line_bytes)
                          : going_along(piece, lines);
  t.b_offset = problem.a.count * rows * t.a.pitch;
  t.stage_bytes = t.b_offset + lines * t.b.pitch;
  const int sum_bytes = t.depth_warps * t.tile_rows * t.sum_pitch() * 4;
  return {t,
          shape.row_units,
          {t.row_tiles * t.column_tiles, kMostThreads,
           kTableBytes + std::max(shape.stages * t.stage_bytes, sum_bytes)}};
}

// In cycles of the busiest multiprocessor.
double estimate(const ProductProblem& problem, const Shape& shape, const ProductLaunch& launch,
                const Gpu& gpu) {
  const Tiling& t = launch.tiling;
  const Codec codec = problem.b.codec;
  const double decoding = codec == Codec::kHalf ? 4 : codec == Codec::kFloat ? 100 : 30;
  const double products =
      shape.row_units * shape.column_units * (codec == Codec::kFloat ? 6 : problem.a.count);
  const double record = 20 + shape.column_units * decoding + 14 * products;
  const auto stages = static_cast<double>(ceil_div(problem.b.records, t.stage_records));
  const double stage = std::max(2 * (t.run * record + 80), t.stage_bytes / 28.0);

  const int by_registers = resident_blocks(codec, shape.row_units);
  const int resident = std::clamp(gpu.shared_bytes / (launch.grid.shared_bytes + 1024), 1, by_registers);
  const int64_t blocks = ceil_div(launch.grid.blocks, gpu.multiprocessors);
  const double latency = 2000 + 200 * stages + t.tile_rows * t.tile_columns / 4.0;
  return static_cast<double>(blocks) * stages * stage +
         static_cast<double>(ceil_div(blocks, resident)) * latency;
}

double distance(const Tiling& t, const runtime::Tuning& wanted) {
  const auto apart = [](int64_t given, int own) {
    return given > 0 ? std::abs(std::log2(static_cast<double>(given) / own)) : 0;
  };
  return apart(wanted.tile_rows, t.tile_rows) + apart(wanted.tile_columns, t.tile_columns) +
         apart(wanted.tile_depth, t.stage_records * kRecordDepth) +
         apart(wanted.k_splits > 1 ? wanted.k_splits : 0, t.depth_warps);
}

}  // namespace

ProductLaunch choose_tiling(const ProductProblem& problem, const Gpu& gpu, const runtime::Tuning& wanted) {
  std::optional<ProductLaunch> best;
  std::pair<double, double> least;
  constexpr std::array kShifts{0, 1, 2, 3};
  constexpr std::array kShapes{Shape::of<FewRows>(), Shape::of<SomeRows>(), Shape::of<ManyRows>()};
  for (const auto [shape, row_shift, column_shift, run_shift] :
       std::views::cartesian_product(kShapes, kShifts, kShifts, kShifts)) {
    if (1 << (row_shift + column_shift) > kWarps) continue;
    const ProductLaunch launch = arrange(problem, shape, row_shift, column_shift, 1 << run_shift);
    const bool threads_cover_a_piece = 1 << launch.tiling.b.shift <= kMostThreads;
    if (launch.grid.shared_bytes > gpu.shared_bytes || !threads_cover_a_piece) continue;
    const std::pair cost(distance(launch.tiling, wanted), estimate(problem, shape, launch, gpu));
    if (!best || cost < least) std::tie(best, least) = std::tie(launch, cost);
  }
  if (!best) fail(ErrorKind::kDevice, "the GPU has only {} bytes of shared memory", gpu.shared_bytes);
  return *best;
}

}  // namespace tilefuse::cuda
