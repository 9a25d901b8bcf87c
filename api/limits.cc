#include "tilefuse/limits.h"

#include <future>

#include "backend/cpu/device.h"
#include "backend/cpu/probes.h"
#include "backend/cpu/threading/thread_pool.h"
#include "backend/cpu/tiling.h"

namespace tilefuse {

MachineLimits measure_limits(int threads, int64_t working_set) {
  if (threads <= 0) threads = cpu::available_threads();
  const cpu::InstructionSet& simd = cpu::default_instruction_set();
  const auto on_all = [&](const auto& rate, auto... arguments) {
    std::vector<std::future<double>> rates(threads);
    for (std::future<double>& one : rates)
      one = std::async(std::launch::async, rate, std::cref(simd), arguments...);
    return std::ranges::fold_left(rates, 0.0,
                                  [](double total, std::future<double>& one) { return total + one.get(); });
  };
  const int64_t cache = cpu::l2_cache_bytes();
  const int64_t far = std::max(std::min<int64_t>(working_set, 256 << 20) / threads, 4 * cache);
  return {on_all(cpu::float_rate), on_all(cpu::integer_rate), on_all(cpu::read_rate, cache / 2),
          on_all(cpu::read_rate, far), cache * threads};
}

}  // namespace tilefuse
