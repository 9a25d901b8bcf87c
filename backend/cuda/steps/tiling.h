#pragma once

#include "backend/cuda/driver/gpu.h"
#include "backend/cuda/kernels/products/product.h"
#include "runtime/plan.h"

namespace tilefuse::cuda {

struct ProductLaunch {
  Tiling tiling;
  int row_units;  // Of the WarpTile.
  Grid grid;
};

// Of all the ways to arrange a block's warps, the nearest to what the user has asked for, and then the
// quickest.
ProductLaunch choose_tiling(const ProductProblem& problem, const Gpu& gpu, const runtime::Tuning& wanted);

}  // namespace tilefuse::cuda
