// Times a warm call from C++ on a model of float32[4] to float32[4], and prints the time as JSON. Calls
// alternate between two pairs of buffers, and wrap them anew each time, so nothing can stay bound.
//
//   call_probe tilefuse|onnxruntime MODEL THREADS --seconds SECONDS

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

#include "tilefuse/compile.h"
#include "tilefuse/session.h"

namespace {

using Buffer = std::array<float, 4>;
constexpr int64_t kLength = std::tuple_size_v<Buffer>;

// Batches keep the clock's own cost out.
void time_calls(double seconds, const auto& call) {
  using Clock = std::chrono::steady_clock;
  constexpr int kBatch = 1000;
  std::array<Buffer, 2> inputs{};
  std::array<Buffer, 2> outputs{};
  std::vector<double> times;
  const auto end = Clock::now() + std::chrono::duration<double>(seconds);
  while (times.empty() || Clock::now() < end) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < kBatch; ++i) call(inputs[i % 2], outputs[i % 2]);
    times.push_back(std::chrono::duration<double>(Clock::now() - start).count() / kBatch);
  }
  std::ranges::sort(times);
  std::printf("{\"median_seconds\": %g}\n", times[times.size() / 2]);
}

void time_tilefuse(const char* model, int threads, double seconds) {
  tilefuse::Session session(tilefuse::compile(model), {.threads = threads});
  const auto wrap = [](Buffer& buffer) {
    return std::array{tilefuse::Tensor::borrow(tilefuse::ElementType::kFloat32, {kLength}, buffer.data())};
  };
  time_calls(seconds, [&](Buffer& x, Buffer& y) { session.run(wrap(x), wrap(y)); });
}

void time_onnxruntime(const char* model, int threads, double seconds) {
  const Ort::Env environment;
  Ort::SessionOptions settings;
  settings.SetIntraOpNumThreads(threads);
  Ort::Session session(environment, model, settings);
  const Ort::MemoryInfo memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeCPU);
  const Ort::RunOptions options;
  const std::array names{"x", "y"};
  const auto wrap = [&](Buffer& buffer) {
    return Ort::Value::CreateTensor(memory, buffer.data(), buffer.size(), &kLength, 1);
  };
  time_calls(seconds, [&](Buffer& x, Buffer& y) {
    const Ort::Value input = wrap(x);
    Ort::Value output = wrap(y);
    session.Run(options, &names.front(), &input, 1, &names.back(), &output, 1);
  });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6) return 2;
  (std::string(argv[1]) == "tilefuse" ? time_tilefuse : time_onnxruntime)(argv[2], std::stoi(argv[3]),
                                                                          std::stod(argv[5]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
