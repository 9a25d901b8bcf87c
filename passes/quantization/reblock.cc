#include "passes/quantization/reblock.h"

#include <algorithm>

#include "ir/quantization.h"

namespace tilefuse::passes {
namespace {

using ir::Size;

constexpr int64_t kWhole = ir::Encoding::kWhole;

// For a few axes on either side that have one product. A block of `from` must be a run of elements in
// row-major order: whole inner axes, then one that is cut, then extents of 1. The axes of `to` then use up
// that run from the innermost on. So [1, whole] of [128, 32] is a run of 32, and becomes [32] of [4096].
std::optional<ir::Axes> reblock_group(std::span<const Size> from, std::span<const int64_t> block,
                                      std::span<const Size> to) {
  Size run = 1;
  bool is_run_complete = false;
  for (size_t axis = from.size(); axis-- > 0;) {
    if (from[axis] == 1) continue;
    if (is_run_complete && block[axis] != 1) return std::nullopt;
    if (block[axis] != kWhole && ir::product(from.first(axis)) != 1 && !divides(block[axis], from[axis]))
      return std::nullopt;
    run = run * (block[axis] == kWhole ? from[axis] : block[axis]);
    is_run_complete |= block[axis] != kWhole;
  }
  ir::Axes result(to.size(), kWhole);
  for (size_t axis = to.size(); is_run_complete && axis-- > 0;) {
    if (divides(to[axis], run)) {
      run = floor_div(run, to[axis]);
    } else if (run.constant() && (ir::product(to.first(axis)) == 1 || divides(run, to[axis]))) {
      result[axis] = run.constant_term();
      run = 1;
    } else {
      return std::nullopt;
    }
  }
  return result;
}

}  // namespace

bool divides(const Size& part, const Size& whole) {
  return part != 0 && floor_div(whole, part) * part == whole;
}

// The shapes are cut into groups wherever the products of their trailing axes meet.
std::optional<ir::Axes> reblock(const ir::Shape& from, const ir::Axes& block, const ir::Shape& to) {
  if (std::ranges::contains(from, 0)) return std::nullopt;
  ir::Axes result(to.size(), kWhole);
  size_t to_end = to.size();
  for (size_t end = from.size(), begin = end; begin-- > 0;) {
    const std::span<const Size> part = std::span(from).subspan(begin, end - begin);
    size_t to_begin = to_end;
    const auto to_part = [&] { return std::span(to).subspan(to_begin, to_end - to_begin); };
    while (to_begin > 0 && (begin == 0 || ir::product(to_part()) != ir::product(part))) --to_begin;
    if (begin > 0 && ir::product(to_part()) != ir::product(part)) continue;
    const std::optional<ir::Axes> extents = reblock_group(part, std::span(block).subspan(begin), to_part());
    if (!extents) return std::nullopt;
    std::ranges::copy(*extents, result.begin() + to_begin);
    end = begin;
    to_end = to_begin;
  }
  return result;
}

}  // namespace tilefuse::passes
