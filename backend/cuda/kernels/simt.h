// All that a kernel needs of the GPU itself. The rest is ordinary C++20 that also compiles for the host,
// where the tests' emulator supplies these few operations.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
// For what is long and rare, so that it is not repeated at each call.
#define HOST_DEVICE_APART __host__ __device__ __noinline__ inline
#else
#define HOST_DEVICE inline
#define HOST_DEVICE_APART inline
#endif

// An array stays in registers only if every index into it is a constant.
#ifdef __CUDA_ARCH__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define ON_DEVICE_ELSE(device, host) device
#else
#define UNROLL
#define NO_UNROLL
#define ON_DEVICE_ELSE(device, host) host
#endif

namespace tilefuse::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMostThreads = 256;  // In a block.

// A thread of a kernel whose blocks work together.
struct Thread {
  int index;
  int count;  // In its block.
  int64_t block;
  std::byte* shared;

  HOST_DEVICE int lane() const { return index & (kWarp - 1); }
  HOST_DEVICE int warp() const { return static_cast<int>(static_cast<unsigned>(index) / kWarp); }
};

// An array that can be loaded and stored by as few instructions as its size allows.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];

  HOST_DEVICE T& operator[](int i) { return values[i]; }
  HOST_DEVICE const T& operator[](int i) const { return values[i]; }
};

using Words = Vector<uint32_t, 4>;
using Floats = Vector<float, 4>;

template <class T>
HOST_DEVICE T& at(std::byte* address, int64_t index = 0) {
  return reinterpret_cast<T*>(address)[index];
}

template <class T>
HOST_DEVICE T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
HOST_DEVICE T larger(T a, T b) {
  return b > a ? b : a;
}

namespace emulator {
void sync_block();
uint32_t shuffle_xor(uint32_t value, int mask);
void copy_async(std::byte* shared, const std::byte* global);
void commit_copies();
void await_copies(int pending);
Words load_matrices(const std::byte* row);
void multiply_add(bool is_bfloat, Floats& sums, const Words& a, uint32_t b0, uint32_t b1);
}  // namespace emulator

HOST_DEVICE void sync_block() { ON_DEVICE_ELSE(__syncthreads(), emulator::sync_block()); }

// The value of the lane whose number differs by `mask`. The whole warp must call it.
template <class T>
HOST_DEVICE T shuffle_xor(T value, int mask) {
  auto words = __builtin_bit_cast(Vector<uint32_t, sizeof(T) / 4>, value);
  for (uint32_t& word : words.values)
    word = ON_DEVICE_ELSE(__shfl_xor_sync(~0U, word, mask), emulator::shuffle_xor(word, mask));
  return __builtin_bit_cast(T, words);
}

// Whether this is the first thread to ask since the flag was cleared.
HOST_DEVICE bool claim(int* flag) { return ON_DEVICE_ELSE(atomicExch(flag, 1), (*flag)++) == 0; }

// Adds to a counter that other threads add to as well, and gives what it held before.
HOST_DEVICE int fetch_add(int* counter, int amount) {
  return ON_DEVICE_ELSE(atomicAdd(counter, amount), (*counter += amount) - amount);
}

// From Hopper on, a kernel starts while the one before it still runs. It must call this before it touches
// anything but constants.
HOST_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts to copy 16 aligned bytes.
HOST_DEVICE void copy_async(std::byte* shared, const std::byte* global) {
#ifdef __CUDA_ARCH__
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
#else
  emulator::copy_async(shared, global);
#endif
}

// Makes a group of the thread's copies since the last call.
HOST_DEVICE void commit_copies() {
  ON_DEVICE_ELSE(asm volatile("cp.async.commit_group;" :: : "memory"), emulator::commit_copies());
}

// Waits for all of the thread's groups but the last `kPending`.
template <int kPending>
HOST_DEVICE void await_copies() {
  ON_DEVICE_ELSE(asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory"),
                 emulator::await_copies(kPending));
}

// Loads four 8x8 matrices of halves from shared memory. Lane 8m + r names row r of matrix m, and lane 4r + c
// gets the pair c of row r of each.
HOST_DEVICE Words load_matrices(const std::byte* row) {
#ifdef __CUDA_ARCH__
  Words pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
  return pairs;
#else
  return emulator::load_matrices(row);
#endif
}

// sums[16, 8] += a[16, 16] · b[16, 8] on a tensor core. Lane 4g + t holds pairs along k of a and b:
//
//   a      (g, 2t)   (g + 8, 2t)   (g, 2t + 8)   (g + 8, 2t + 8)
//   b      (2t, g)   (2t + 8, g)
//   sums   (g, 2t)   (g, 2t + 1)   (g + 8, 2t)   (g + 8, 2t + 1)
//
// The products are exact, but the sums are truncated, so a long one must be finished outside.
template <bool kIsBfloat>
HOST_DEVICE void multiply_add(Floats& sums, const Words& a, uint32_t b0, uint32_t b1) {
#ifdef __CUDA_ARCH__
#define MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsBfloat) {
    MMA("bf16");
  } else {
    MMA("f16");
  }
#undef MMA
#else
  emulator::multiply_add(kIsBfloat, sums, a, b0, b1);
#endif
}

// Combines a value of each of `lanes` neighbouring lanes, and gives them all the result.
template <class T, class Combine>
HOST_DEVICE T reduce_lanes(T value, int lanes, const Combine& combine) {
  UNROLL for (int mask = lanes / 2; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

inline constexpr int kReductionBytes = kMostThreads / kWarp * sizeof(uint64_t);

// The same for a block, which needs kReductionBytes of shared memory.
template <class T, class Combine>
HOST_DEVICE T reduce_block(const Thread& thread, T value, const Combine& combine) {
  value = reduce_lanes(value, kWarp, combine);
  if (thread.count == kWarp) return value;
  if (thread.lane() == 0) at<T>(thread.shared, thread.warp()) = value;
  sync_block();
  value = at<T>(thread.shared);
  for (int warp = 1; warp < thread.count / kWarp; ++warp) value = combine(value, at<T>(thread.shared, warp));
  sync_block();
  return value;
}

}  // namespace tilefuse::cuda
