// Times multiply-adds that wait for nothing, and prints as JSON how long so many of them would take.
//
//   peak_probe float32|int8 COUNT THREADS --seconds SECONDS

#include <hwy/highway.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <future>
#include <string>
#include <string_view>
#include <vector>

namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Enough sums to cover the latency of four multipliers, or as many as AVX2 has registers for.
constexpr size_t kSums = HWY_TARGET == HWY_AVX2 ? 12 : 16;
constexpr size_t kTurns = 1 << 16;

// Hides a value from the compiler, which would otherwise compute each product once, or never.
HWY_INLINE auto concealed(auto vector) {
  auto raw = vector.raw;
#if HWY_ARCH_X86
  asm volatile("" : "+v"(raw));
#else
  asm volatile("" : "+w"(raw));
#endif
  return decltype(vector)(raw);
}

struct Float32 {
  static constexpr hn::ScalableTag<float> kLanes{};
  static constexpr size_t kTermsPerLane = 1;

  static HWY_INLINE auto add(auto sum, auto x) { return hn::MulAdd(x, x, sum); }
};

// Without an instruction for dot products, the fastest way is one that sums pairs in 16 bits.
struct Int8 {
  static constexpr hn::ScalableTag<int32_t> kLanes{};
  static constexpr size_t kTermsPerLane = 4;

  static HWY_INLINE auto add(auto sum, auto x) {
#ifdef __AVX512VNNI__
    return decltype(sum){_mm512_dpbusd_epi32(sum.raw, x.raw, x.raw)};
#elif defined(__AVXVNNI__)
    return decltype(sum){_mm256_dpbusd_avx_epi32(sum.raw, x.raw, x.raw)};
#else
    const auto bytes = hn::BitCast(hn::ScalableTag<int8_t>(), x);
    if constexpr (HWY_ARCH_ARM) {
      return hn::SumOfMulQuadAccumulate(kLanes, bytes, bytes, sum);
    } else {
      const hn::ScalableTag<int16_t> pairs;
      const auto unsigned_bytes = hn::BitCast(hn::ScalableTag<uint8_t>(), x);
      const auto products = hn::SatWidenMulPairwiseAdd(pairs, unsigned_bytes, bytes);
      return hn::BitCast(kLanes, hn::Add(hn::BitCast(pairs, sum), products));
    }
#endif
  }
};

// The sums are arguments, since those stay in registers.
template <class Kind>
HWY_INLINE void burst(auto... sums) {
  auto x = hn::Set(Kind::kLanes, 1);
  if constexpr (sizeof...(sums) < kSums) {
    burst<Kind>(concealed(x), sums...);
  } else {
    for (size_t turn = 0; turn < kTurns; ++turn) ((sums = concealed(Kind::add(sums, x = concealed(x)))), ...);
  }
}

// One thread's multiply-adds a second, in the fastest of its bursts.
template <class Kind>
double measure_rate(Clock::time_point start, Seconds duration) {
  std::vector<double> times;
  do {
    const Clock::time_point before = Clock::now();
    burst<Kind>();
    times.push_back(Seconds(Clock::now() - before).count());
  } while (Clock::now() - start < duration);
  const size_t count = kTurns * kSums * hn::Lanes(Kind::kLanes) * Kind::kTermsPerLane;
  return static_cast<double>(count) / std::ranges::min(times);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 6) {
    std::fputs("usage: peak_probe float32|int8 COUNT THREADS --seconds SECONDS\n", stderr);
    return 2;
  }
  const auto measure = std::string_view(argv[1]) == "int8" ? measure_rate<Int8> : measure_rate<Float32>;
  const double count = std::stod(argv[2]);
  const Seconds duration(std::stod(argv[5]));

  const Clock::time_point start = Clock::now();
  std::vector<std::future<double>> rates(std::stoull(argv[3]));
  for (std::future<double>& rate : rates) rate = std::async(std::launch::async, measure, start, duration);
  double total = 0;
  for (std::future<double>& rate : rates) total += rate.get();
  std::printf("{\"median_seconds\": %g, \"multiply_adds\": %g}\n", count / total, count);
}
