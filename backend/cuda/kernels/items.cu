#include "backend/cuda/kernels/advance.h"
#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/kernels/instantiate.h"
#include "backend/cuda/kernels/movement.h"
#include "backend/cuda/kernels/products/product.h"
#include "backend/cuda/kernels/recurrent.h"
#include "backend/cuda/kernels/spatial.h"

namespace tilefuse::cuda {

template Entry entry_of<AddSplits>();
template Entry entry_of<Advance>();
template Entry entry_of<Combine>();
template Entry entry_of<ConvolveTokens>();
template Entry entry_of<Decode<Coded>>();
template Entry entry_of<Decode<Packed>>();
template Entry entry_of<Decode<Planes>>();
template Entry entry_of<Enumerate>();
template Entry entry_of<MapLanes>();
template Entry entry_of<MapScalars>();
template Entry entry_of<Move>();
template Entry entry_of<MoveWords>();
template Entry entry_of<PackWeights>();
template Entry entry_of<PlainConvolution>();
template Entry entry_of<PlainProduct>();
template Entry entry_of<PoolWindows>();
template Entry entry_of<Rotate>();
template Entry entry_of<SplitIntoPlanes>();

}  // namespace tilefuse::cuda
