// The attributes that convolutions and pools share.
#pragma once

#include "frontend/node_view.h"

namespace tilefuse::frontend {

inline ir::Size ceil_div(const ir::Size& dividend, int64_t divisor) {
  return floor_div(dividend + divisor - 1, divisor);
}

// An attribute of `count` numbers, which are all `least` if it is absent.
ir::Axes numbers(NodeView& node, std::string_view name, size_t count, int64_t least);

// `pads` and `auto_pad`.
class Pads {
 public:
  Pads(NodeView& node, size_t axes);

  // These are 0 if `is_same`.
  int64_t before(size_t axis) const { return amounts_[axis]; }
  int64_t after(size_t axis) const { return amounts_[amounts_.size() / 2 + axis]; }
  // Whether the padding is whatever makes the stride alone decide the result's length.
  bool is_same() const { return mode_ == Mode::kSameUpper || mode_ == Mode::kSameLower; }
  // The part of such padding that goes before the first position.
  ir::Size leading_share(const ir::Size& total) const {
    return floor_div(max(total, 0) + (mode_ == Mode::kSameUpper ? 0 : 1), 2);
  }

 private:
  enum class Mode { kNotSet, kValid, kSameUpper, kSameLower };

  Mode mode_;
  ir::Axes amounts_;
};

}  // namespace tilefuse::frontend
