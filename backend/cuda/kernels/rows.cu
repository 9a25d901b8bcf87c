#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/instantiate.h"
#include "backend/cuda/kernels/products/dots.h"
#include "backend/cuda/kernels/products/groups.h"
#include "backend/cuda/kernels/recurrent.h"
#include "backend/cuda/kernels/rows.h"

namespace tilefuse::cuda {

template Entry entry_of<Attend<1, 1>>();
template Entry entry_of<Attend<1, 2>>();
template Entry entry_of<Attend<4, 1>>();
template Entry entry_of<Attend<4, 2>>();
template Entry entry_of<AttendLinearly>();
template Entry entry_of<Dots>();
template Entry entry_of<GroupRows>();
template Entry entry_of<MergeSplits>();
template Entry entry_of<NormalizeRows>();
template Entry entry_of<ReduceAxes>();
template Entry entry_of<SoftmaxRows>();
template Entry entry_of<StoreInPages>();
template Entry entry_of<TopOfRows>();
template Entry entry_of<TopOfSlices>();

}  // namespace tilefuse::cuda
