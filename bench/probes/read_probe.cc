// Times the fastest way that it knows to read a buffer once, and prints the time as JSON.
//
//   read_probe BYTES THREADS --seconds SECONDS

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Words = std::span<const uint64_t>;
using Reader = uint64_t (*)(Words);

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kLineWords = 8;
constexpr size_t kPrefetchWords = 128;

// Some cores keep more reads in flight when they follow several streams, and some do best with one.
template <size_t kStreams>
uint64_t read_streams(Words words) {
  const size_t length = words.size() / kStreams / kLineWords * kLineWords;
  uint64_t sum = 0;
  for (size_t i = 0; i < length; i += kLineWords) {
    for (size_t stream = 0; stream < kStreams; ++stream) {
      // One word brings in its whole cache line.
      const uint64_t* line = &words[stream * length + i];
      __builtin_prefetch(line + kPrefetchWords);
      sum += *line;
    }
  }
  return sum;
}

// The median time of one thread's passes over its part.
double time_passes(Reader read, Words part, Clock::time_point start, Seconds duration) {
  std::vector<double> times;
  do {
    const Clock::time_point before = Clock::now();
    [[maybe_unused]] const volatile uint64_t sum = read(part);
    times.push_back(Seconds(Clock::now() - before).count());
  } while (Clock::now() - start < duration);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// The threads' rates add up: none waits for another, so no time goes to synchronizing.
double time_threads(Reader read, Words words, size_t threads, Seconds duration) {
  const size_t share = words.size() / threads;
  const Clock::time_point start = Clock::now();
  std::vector<std::future<double>> times;
  for (size_t i = 0; i < threads; ++i) {
    times.push_back(
        std::async(std::launch::async, time_passes, read, words.subspan(i * share, share), start, duration));
  }
  double parts_per_second = 0;
  for (std::future<double>& time : times) parts_per_second += 1 / time.get();
  return static_cast<double>(threads) / parts_per_second;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) {
    std::fputs("usage: read_probe BYTES THREADS --seconds SECONDS\n", stderr);
    return 2;
  }
  const size_t bytes = std::stoull(argv[1]);
  const size_t threads = std::stoull(argv[2]);
  const Seconds duration(std::stod(argv[4]));

  // The spare page keeps prefetches inside the buffer.
  const size_t capacity = (bytes / kHugePageBytes + 2) * kHugePageBytes;
  const std::unique_ptr<void, void (*)(void*)> buffer(std::aligned_alloc(kHugePageBytes, capacity),
                                                      std::free);
  if (!buffer) {
    std::perror("read_probe");
    return 1;
  }
  madvise(buffer.get(), capacity, MADV_HUGEPAGE);
  const std::span words(static_cast<uint64_t*>(buffer.get()), bytes / sizeof(uint64_t));
  std::iota(words.begin(), words.end(), 0);

  const std::array<Reader, 4> readers = {read_streams<1>, read_streams<2>, read_streams<4>, read_streams<8>};
  std::vector<double> times;
  for (const Reader read : readers)
    times.push_back(time_threads(read, words, threads, duration / readers.size()));
  std::printf("{\"median_seconds\": %g, \"bytes\": %zu}\n", std::ranges::min(times), bytes);
}
