// Which kernels there are for packed weights. Each type of half has a .cu file, so that the two compile side
// by side.
#pragma once

#include "backend/cuda/kernels/instantiate.h"
#include "backend/cuda/kernels/products/product.h"
#include "backend/cuda/kernels/products/unpack.h"

namespace tilefuse::cuda {

// What `choose` gives for the Arithmetic of quantized weights.
template <class Half, class Choose>
Entry entry_for_codes(const Packed& b, const Choose& choose) {
  using enum Codec;
  const bool is_fine = b.groups == 2;
  switch (b.codec) {
    case kInt4: return is_fine ? choose(Arithmetic<kInt4, Half, 2>()) : choose(Arithmetic<kInt4, Half>());
    case kFloat4:
      return is_fine ? choose(Arithmetic<kFloat4, Half, 2>()) : choose(Arithmetic<kFloat4, Half>());
    case kInt8: return choose(Arithmetic<kInt8, Half>());
    case kFloat8: return choose(Arithmetic<kFloat8, Half>());
    default: return choose(Arithmetic<kTable, Half>());
  }
}

template <class Half>
Entry product_entry(const Packed& b, bool is_exact, int row_units) {
  using enum Codec;
  const auto choose = [=]<class A>(A) {
    if (row_units == FewRows::kRows) return entry_of<Product<A, FewRows>>();
    return row_units == SomeRows::kRows ? entry_of<Product<A, SomeRows>>() : entry_of<Product<A, ManyRows>>();
  };
  if constexpr (Half::kIsBfloat) {
    if (b.codec == kFloat) return choose(Arithmetic<kFloat, Half>());
  } else {
    if (is_exact) return choose(Arithmetic<kInt8, Half, 1, true>());
  }
  return b.codec == kHalf ? choose(Arithmetic<kHalf, Half>()) : entry_for_codes<Half>(b, choose);
}

template <class Half>
Entry unpack_entry(const Packed& b) {
  return entry_for_codes<Half>(b, []<class A>(A) { return entry_of<Unpack<A>>(); });
}

}  // namespace tilefuse::cuda
