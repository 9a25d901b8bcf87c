// Visits every point of a nest of integer ranges, a whole cell of points at a time.
//
// sweep() is a loop whose counter is a variable. Its body runs once for each run of values that it cannot
// tell apart: whenever the body asks a question whose answer would change along the run, the run is cut short
// there, and the rest is left to the next turn. So this covers 131,072 positions in two turns:
//
//   cells.sweep(0, 131071, [&](const Affine& position) { if (cells.at_most(position, 4095)) ... });
//
// Sweeps nest, and the ends of a run are affine in the variables outside it. The runs in progress are the
// current cell of a cylindrical decomposition. Every answer holds for all of that cell, so a claim that is
// checked in the innermost body is proved for every point. What is not affine is settled by cutting the cell
// down until the operands are constant, which at worst visits the points one by one.
#pragma once

#include <functional>
#include <vector>

#include "passes/paging/affine.h"

namespace tilefuse::passes {

class Cells {
 public:
  // From `first` to `last`, both included, in ascending runs.
  void sweep(const Affine& first, const Affine& last, const std::function<void(const Affine&)>& body);

  // Each of these cuts the cell down to where its answer holds.
  bool at_most(const Affine& a, const Affine& b) { return is_nonnegative(b - a); }
  bool equal(const Affine& a, const Affine& b) { return at_most(a, b) && at_most(b, a); }
  ir::Integer pin(const Affine& x);
  Affine multiply(const Affine& a, const Affine& b);
  Affine floor_div(const Affine& dividend, ir::Integer divisor);

  // The value at the cell's first point.
  ir::Integer sample(const Affine& x) const;
  // The same value, without the variables whose run is a single point.
  Affine simplified(Affine x) const;
  // The value at either end of the innermost run, as it is so far.
  Affine at_first(const Affine& x) const { return x.substituted(runs_.size() - 1, runs_.back().first); }
  Affine at_last(const Affine& x) const { return x.substituted(runs_.size() - 1, runs_.back().last); }

  struct Bounds {
    ir::Integer low;
    ir::Integer high;
  };
  // They may be wider than the cell's.
  Bounds bounds_of(const Affine& x) const;

  // Counts a step of work. Throws Unproved after a few seconds' worth.
  void spend();

 private:
  struct Run {
    Affine first;
    Affine last;
    ir::Integer sample;
    Bounds bounds;  // They answer most questions at once.
  };

  bool is_nonnegative(const Affine& x);

  std::vector<Run> runs_;  // By variable, from the outermost.
  int64_t work_ = 0;
};

}  // namespace tilefuse::passes
