#pragma once

#include "ir/graph/op.h"

namespace tilefuse::ir {

// The discrete Fourier transform of each signal in [..., samples, parts], where a real number has one part
// and a complex one two. Signals are cut, or padded with zeros, to input_count(). The inverse divides by
// `length`.
struct Fourier {
  static constexpr std::string_view kName = "Fourier";
  Size length;
  bool inverse = false;
  // The spectrum stops at bin length / 2. An inverse takes each further bin to be the conjugate of its mirror
  // image, and gives only the real parts.
  bool one_sided = false;

  void fields(this auto& self, const auto& visit) {
    visit("length", self.length);
    visit("inverse", self.inverse);
    visit("one_sided", self.one_sided);
  }

  bool gives_reals() const { return one_sided && inverse; }
  Size input_count() const { return gives_reals() ? floor_div(length, 2) + 1 : length; }
  Size output_count() const { return one_sided && !inverse ? floor_div(length, 2) + 1 : length; }

  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;
  static bool map_axis(AxisMap& map) { return map.from_end() > 1 && map.link(0, map.axis()); }
};

}  // namespace tilefuse::ir
