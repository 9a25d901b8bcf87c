#include "backend/cuda/steps/tiling.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>
#include <vector>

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

// With a stack, it is the most that any choice of matrices needs: each that is picked may end in a short
// tile.
int64_t count_row_tiles(const ProductProblem& problem, int tile_rows) {
  if (problem.groups.matrices == 0) return ceil_div(problem.rows, tile_rows);
  const int64_t picked = std::min<int64_t>(problem.groups.matrices, problem.rows);
  return picked + (problem.rows - picked) / tile_rows;
}

ProductLaunch arrange(const ProductProblem& problem, const Shape& shape, int row_shift, int column_shift,
                      int run, int split_shift) {
  const Packed& b = problem.b;
  Tiling t{.row_shift = row_shift,
           .column_shift = column_shift,
           .depth_warps = kWarps >> (row_shift + column_shift),
           .run = run,
           .tile_rows = shape.row_units * 8 << row_shift,
           .tile_columns = shape.column_units * kRecordColumns << column_shift};
  t.stage_records = t.depth_warps * run;
  t.split_shift = split_shift;
  t.split_records = static_cast<int>(round_up(ceil_div(b.records, 1 << split_shift), t.stage_records));
  t.row_tiles = count_row_tiles(problem, t.tile_rows);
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
          {t.row_tiles * t.column_tiles << split_shift, kMostThreads,
           kTableBytes + std::max(shape.stages * t.stage_bytes, sum_bytes)}};
}

// The cost model, in cycles of the busiest multiprocessor: the longer of computing and reading, plus latency.
// Each of the three is a weighted sum of counts. The kit's `tune` fits the weights to what it measures.
enum Part : size_t { kCompute, kMemory, kLatency, kParts };
constexpr std::array<std::string_view, kParts> kPartNames{"compute", "memory", "latency"};

struct Term {
  std::string_view name;
  Part part;
  double weight;
  double count;
};

auto terms_of(const ProductProblem& problem, const Shape& shape, const ProductLaunch& launch,
              const Gpu& gpu) {
  const Tiling& t = launch.tiling;
  const Codec codec = problem.b.codec;
  const int by_registers = resident_blocks(codec, shape.row_units);
  const int resident = std::clamp(gpu.shared_bytes / (launch.grid.shared_bytes + 1024), 1, by_registers);
  const int64_t blocks = ceil_div(launch.grid.blocks, gpu.multiprocessors);
  const auto waves = static_cast<double>(ceil_div(blocks, resident));
  const auto block_stages = static_cast<double>(ceil_div(t.split_records, t.stage_records));
  const double stages = static_cast<double>(blocks) * block_stages;
  const double records = stages * t.run;
  const double units = records * shape.column_units;
  const int planes = codec == Codec::kFloat ? 6 : problem.a.count;
  const double is_split = t.split_shift > 0 ? 1 : 0;
  const auto split_sums = static_cast<double>(problem.rows * problem.epilogue.columns << t.split_shift);
  return std::array{Term{"stages", kCompute, 160, stages}, Term{"records", kCompute, 40, records},
                    Term{"units_of_halves", kCompute, 8, codec == Codec::kHalf ? units : 0},
                    Term{"units_of_floats", kCompute, 200, codec == Codec::kFloat ? units : 0},
                    Term{"units_of_codes", kCompute, 60, is_dense(codec) ? 0 : units},
                    Term{"products", kCompute, 28, units * shape.row_units * planes},
                    Term{"bytes", kMemory, 1 / 28.0, stages * t.stage_bytes},
                    Term{"waves", kLatency, 2000, waves},
                    Term{"barriers", kLatency, 200, waves * block_stages},
                    Term{"results", kLatency, 0.25, waves * t.tile_rows * t.tile_columns},
                    // The weights of these two are guesses.
                    Term{"second_launch", kLatency, 3000, is_split},
                    Term{"split_sums", kLatency, 0.25, is_split * split_sums / gpu.multiprocessors}};
}

double estimate(std::span<const Term> terms) {
  std::array<double, kParts> parts{};
  for (const Term& term : terms) parts[term.part] += term.weight * term.count;
  return std::max(parts[kCompute], parts[kMemory]) + parts[kLatency];
}

double distance(const Tiling& t, const runtime::Tuning& wanted) {
  const auto apart = [](int64_t given, int own) {
    return given > 0 ? std::abs(std::log2(static_cast<double>(given) / own)) : 0;
  };
  return apart(wanted.tile_rows, t.tile_rows) + apart(wanted.tile_columns, t.tile_columns) +
         apart(wanted.tile_depth, t.stage_records * kRecordDepth) +
         apart(wanted.k_splits > 1 ? wanted.k_splits : 0, t.depth_warps);
}

struct Candidate {
  Shape shape;
  ProductLaunch launch;
  std::pair<double, double> cost;
};

// Many rows fill the GPU without a split.
int most_split_shift(const ProductProblem& problem, const Trials& trials) {
  constexpr int64_t kMostRows = 64;
  return trials.split_k && problem.rows <= kMostRows ? 3 : 0;
}

bool is_possible(const ProductProblem& problem, const ProductLaunch& launch, const Gpu& gpu) {
  const Tiling& t = launch.tiling;
  const bool threads_cover_a_piece = 1 << t.b.shift <= kMostThreads;
  const bool each_split_has_work = int64_t{t.split_records} * ((1 << t.split_shift) - 1) < problem.b.records;
  return launch.grid.shared_bytes <= gpu.shared_bytes && threads_cover_a_piece && each_split_has_work;
}

std::vector<Candidate> list_candidates(const ProductProblem& problem, const Gpu& gpu,
                                       const runtime::Tuning& wanted, const Trials& trials) {
  constexpr std::array kShifts{0, 1, 2, 3};
  constexpr std::array kShapes{Shape::of<FewRows>(), Shape::of<SomeRows>(), Shape::of<ManyRows>()};
  std::vector<Candidate> candidates;
  for (const auto [split_shift, shape, row_shift, column_shift, run_shift] : std::views::cartesian_product(
           std::views::iota(0, most_split_shift(problem, trials) + 1), kShapes, kShifts, kShifts, kShifts)) {
    if (1 << (row_shift + column_shift) > kWarps) continue;
    const ProductLaunch launch =
        arrange(problem, shape, row_shift, column_shift, 1 << run_shift, split_shift);
    if (!is_possible(problem, launch, gpu)) continue;
    candidates.push_back(
        {shape, launch, {distance(launch.tiling, wanted), estimate(terms_of(problem, shape, launch, gpu))}});
  }
  return candidates;
}

std::string describe(const Tiling& t, size_t tilings, std::span<const Term> terms) {
  const auto describe_term = [](const Term& term) {
    return fmt::format(R"(["{}", "{}", {}, {}])", term.name, kPartNames[term.part], term.weight, term.count);
  };
  return fmt::format(
      R"("tile": [{}, {}, {}], "warps": [{}, {}, {}], "splits": {}, "tilings": {}, "terms": [{}])",
      t.tile_rows, t.tile_columns, t.stage_records * kRecordDepth, 1 << t.row_shift, 1 << t.column_shift,
      t.depth_warps, 1 << t.split_shift, tilings,
      fmt::join(terms | std::views::transform(describe_term), ", "));
}

}  // namespace

ProductLaunch choose_tiling(const ProductProblem& problem, const Gpu& gpu, const runtime::Tuning& wanted,
                            const Trials& trials) {
  std::vector<Candidate> candidates = list_candidates(problem, gpu, wanted, trials);
  if (candidates.empty())
    fail(ErrorKind::kDevice, "the GPU has only {} bytes of shared memory", gpu.shared_bytes);
  if (trials.tiling) std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  const Candidate& chosen = trials.tiling ? candidates[*trials.tiling % candidates.size()]
                                          : *std::ranges::min_element(candidates, {}, &Candidate::cost);
  log_choice("tiled", [&] {
    return describe(chosen.launch.tiling, candidates.size(),
                    terms_of(problem, chosen.shape, chosen.launch, gpu));
  });
  return chosen.launch;
}

}  // namespace tilefuse::cuda
