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
  // Outputs that sum the same taps: those of some places, at one residue.
  struct Zone {
    Range places;
    int64_t residue;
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

  // If `repeats`, every output is the first one, which an epilogue broadcasts. It leaves one zone for each
  // residue.
  void bind(int64_t input_length, int64_t output_length, int64_t pad, bool repeats);

  const std::vector<Tap>& taps() const { return taps_; }
  int64_t places() const { return places_; }
  int64_t step() const { return step_; }
  int64_t period() const { return period_; }
  // From the first input that so many places read to the last, and how much of that their neighbours read
  // too.
  int64_t span(int64_t places) const { return (places - 1) * step_ + highest_ - lowest_ + 1; }
  int64_t halo() const { return std::max<int64_t>(span(1) - step_, 0); }
  // The same, less the padding.
  Range reach_of(Range places) const {
    return overlap({places.begin * step_ + lowest_, span(places.size)}, {0, input_length_});
  }

  const std::vector<Zone>& zones() const { return zones_; }
  bool sums(const Zone& zone, size_t tap) const;
  // The share of all taps that meet the input, and the number of zones that skipping the others takes.
  std::pair<double, int64_t> gain_from_skipping();
  // Starts a zone wherever a tap enters or leaves the input, so that no zone sums any padding.
  void skip_padding();
  bool reads_padding() const {
    return !skips_padding_ && (lowest_ < 0 || lowest_ + span(places_) > input_length_);
  }

  // Cuts the places into pieces, one for each tile. A piece's patch holds all inputs from the first that it
  // reads to the last or, if that is smaller, a separate run of inputs for each tap. An input that is read in
  // place is a patch of the first kind.
  void cut(int64_t most_places, int64_t unit, bool in_place);
  const std::vector<Range>& pieces() const { return pieces_; }
  int64_t longest_piece() const { return longest_piece_; }

  int64_t slots() const { return is_by_tap_ ? slot_of_tap(taps_.size()) : span(longest_piece_); }
  // A tap of a piece's nth place reads slot n * slots_per_place() + slot_of_tap(tap).
  int64_t slots_per_place() const { return is_by_tap_ ? std::min<int64_t>(step_, 1) : step_; }
  int64_t slot_of_tap(size_t tap) const;
  size_t run_count() const { return is_by_tap_ ? taps_.size() : 1; }
  Run run(size_t index, Range places) const;

 private:
  int64_t inputs_per_tap(int64_t places) const { return step_ == 0 ? 1 : places; }
  // The places for which a tap meets the input.
  Range inside(const Tap& tap) const;

  int64_t stride_ = 1;
  int64_t dilation_ = 1;
  bool is_transposed_ = false;
  std::vector<Tap> taps_{Tap{}};

  int64_t input_length_ = 0;
  int64_t places_ = 0;
  int64_t step_ = 1;
  int64_t period_ = 1;
  int64_t lowest_ = 0;  // Of the shifts.
  int64_t highest_ = 0;
  std::vector<Zone> zones_;
  std::vector<int64_t> borders_;  // Where a tap enters or leaves the input, with both ends.
  bool skips_padding_ = false;
  std::vector<Range> pieces_;
  int64_t longest_piece_ = 1;
  bool is_by_tap_ = false;
};

}  // namespace tilefuse::cpu
