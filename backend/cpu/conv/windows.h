// Where the windows of a convolution lie, in its input and in the patch of it that a tile copies.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/tiling.h"
#include "ir/ops/convolution.h"

namespace tilefuse::cpu {

// One axis of a convolution, in a form that covers transposed ones too. Output `place * period + residue`
// sums the taps of that residue, each of which reads input `place * step + shift`. An ordinary convolution
// has a period of 1, so a place is an output position. A transposed one has its stride as the period: the
// outputs of each residue are then an ordinary convolution, and all residues read the same patch.
class WindowAxis {
 public:
  struct Tap {
    int64_t residue;
    int64_t shift;
  };
  // Consecutive slots of a patch, which hold the inputs `first`, `first + step`, and so on.
  struct Run {
    Range slots;
    int64_t first;
    int64_t step;
    Range inside;  // Those of them, counted from 0, that are not padding.
  };

  // By default each output reads the input at its own position, as along the batch.
  WindowAxis() = default;
  WindowAxis(const ir::Conv& op, size_t axis);

  // If `repeats`, every output is the first one, which an epilogue broadcasts.
  void bind(int64_t input_length, int64_t output_length, int64_t pad, bool repeats);
  // Cuts the places into pieces, one for each tile. A piece's patch holds all inputs from the first that it
  // reads to the last or, if that is smaller, a separate run of inputs for each tap. An input that is read in
  // place is a patch of the first kind.
  void cut(int64_t most_places, int64_t unit, bool in_place);

  const std::vector<Tap>& taps() const { return taps_; }
  const Partition& pieces() const { return pieces_; }
  int64_t period() const { return period_; }
  int64_t residues() const { return std::min(period_, output_length_); }
  // Those of the places that have an output with this residue.
  Range with_residue(Range places, int64_t residue) const;
  bool reads_padding() const { return lowest_ < 0 || lowest_ + span(pieces_.extent) > input_length_; }

  int64_t slots() const { return is_by_tap_ ? slot_of_tap(taps_.size()) : span(pieces_.piece); }
  // A tap of a piece's nth place reads slot n * slots_per_place() + slot_of_tap(tap).
  int64_t slots_per_place() const { return is_by_tap_ ? std::min<int64_t>(step_, 1) : step_; }
  int64_t slot_of_tap(size_t tap) const;
  size_t run_count() const { return is_by_tap_ ? taps_.size() : 1; }
  Run run(size_t index, Range places) const;

 private:
  int64_t span(int64_t places) const { return (places - 1) * step_ + highest_ - lowest_ + 1; }
  int64_t inputs_per_tap(int64_t places) const { return step_ == 0 ? 1 : places; }

  int64_t stride_ = 1;
  int64_t dilation_ = 1;
  bool is_transposed_ = false;
  std::vector<Tap> taps_{Tap{}};

  int64_t input_length_ = 0;
  int64_t output_length_ = 0;
  int64_t step_ = 1;
  int64_t period_ = 1;
  int64_t lowest_ = 0;  // Of the shifts.
  int64_t highest_ = 0;
  Partition pieces_;
  bool is_by_tap_ = false;
};

}  // namespace tilefuse::cpu
