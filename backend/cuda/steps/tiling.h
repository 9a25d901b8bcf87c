#pragma once

#include "backend/cuda/driver/gpu.h"
#include "backend/cuda/kernels/products/product.h"
#include "backend/cuda/trials.h"
#include "runtime/plan.h"

namespace tilefuse::cuda {

struct ProductLaunch {
  Tiling tiling;
  int row_units;  // Of the WarpTile.
  Grid grid;
};

// Picks the arrangement of a block's warps whose tile is nearest to `wanted`. Estimated time breaks ties.
ProductLaunch choose_tiling(const ProductProblem& problem, const Gpu& gpu, const runtime::Tuning& wanted,
                            const Trials& trials);

}  // namespace tilefuse::cuda
