// A kernel is a struct of its arguments, of one of two kinds:
//
//   int64_t count; void operator()(int64_t item) const     independent items, a thread for each
//   void operator()(const Thread& thread) const            blocks that work together
//
// Host code fills it in. One .cu file compiles it, by an explicit instantiation of entry_of.
#pragma once

#include "backend/cuda/kernels/simt.h"

namespace tilefuse::cuda {

template <class Kernel>
concept ItemKernel = requires(Kernel kernel) { kernel(kernel.count); };

struct Entry {
  const void* function;
  bool has_items;
};

template <class Kernel>
Entry entry_of();

}  // namespace tilefuse::cuda
