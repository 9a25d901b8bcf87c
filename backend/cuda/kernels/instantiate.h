// The definition of entry_of, for the .cu files alone.
#pragma once

#include "backend/cuda/kernels/entry.h"

namespace tilefuse::cuda {

// A kernel may cap its registers, so that a multiprocessor holds this many of its largest blocks.
template <class Kernel>
constexpr int resident_blocks() {
  if constexpr (requires { Kernel::kResidentBlocks; }) {
    return Kernel::kResidentBlocks;
  } else {
    return 2;
  }
}

template <class Kernel>
HOST_DEVICE void run_thread(const Kernel& kernel, const Thread& thread) {
  if constexpr (!requires { Kernel::kAwaitsByItself; }) await_earlier_kernels();
  if constexpr (ItemKernel<Kernel>) {
    if (const int64_t item = thread.block * thread.count + thread.index; item < kernel.count) kernel(item);
  } else {
    kernel(thread);
  }
}

#ifdef __CUDACC__

template <class Kernel>
__global__ void __launch_bounds__(kMostThreads, resident_blocks<Kernel>())
    enter(const __grid_constant__ Kernel kernel) {
  extern __shared__ Words shared[];
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  // The empty asm hides the address from the compiler, which would otherwise recompute it in inner loops from
  // a slow special register.
  auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("" : "+r"(address));
  run_thread(kernel, {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x), blockIdx.x,
                      static_cast<std::byte*>(__cvta_shared_to_generic(address))});
}

#else

template <class Kernel>
void enter(const void* kernel, const Thread& thread) {
  run_thread(*static_cast<const Kernel*>(kernel), thread);
}

#endif

template <class Kernel>
Entry entry_of() {
  static_assert(sizeof(Kernel) <= 4096, "larger arguments are slower to launch");
  return {reinterpret_cast<const void*>(&enter<Kernel>), ItemKernel<Kernel>};
}

}  // namespace tilefuse::cuda
