// Which product kernels there are. Each type of half has a .cu file, so that the two compile side by side.
#pragma once

#include "backend/cuda/kernels/instantiate.h"
#include "backend/cuda/kernels/product.h"

namespace tilefuse::cuda {

template <class A>
Entry product_entry_with(int row_units) {
  if (row_units == FewRows::kRows) return entry_of<Product<A, FewRows>>();
  return row_units == SomeRows::kRows ? entry_of<Product<A, SomeRows>>() : entry_of<Product<A, ManyRows>>();
}

template <class Half>
Entry product_entry(const Packed& b, bool is_exact, int row_units) {
  using enum Codec;
  if constexpr (Half::kIsBfloat) {
    if (b.codec == kFloat) return product_entry_with<Arithmetic<kFloat, Half>>(row_units);
  } else {
    if (is_exact) return product_entry_with<Arithmetic<kInt8, Half, 1, true>>(row_units);
  }
  const bool is_fine = b.groups == 2;
  switch (b.codec) {
    case kInt4:
      return is_fine ? product_entry_with<Arithmetic<kInt4, Half, 2>>(row_units)
                     : product_entry_with<Arithmetic<kInt4, Half>>(row_units);
    case kFloat4:
      return is_fine ? product_entry_with<Arithmetic<kFloat4, Half, 2>>(row_units)
                     : product_entry_with<Arithmetic<kFloat4, Half>>(row_units);
    case kInt8: return product_entry_with<Arithmetic<kInt8, Half>>(row_units);
    case kFloat8: return product_entry_with<Arithmetic<kFloat8, Half>>(row_units);
    case kTable: return product_entry_with<Arithmetic<kTable, Half>>(row_units);
    default: return product_entry_with<Arithmetic<kHalf, Half>>(row_units);
  }
}

}  // namespace tilefuse::cuda
