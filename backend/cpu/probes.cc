#include "backend/cpu/probes.h"

#include <chrono>

#include "ir/tensor.h"

namespace tilefuse::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Ones, since a CPU may skip work on zeros, and untouched pages are all the same page.
ir::Tensor ones(int64_t count) {
  ir::Tensor tensor = ir::Tensor::allocate(ElementType::kFloat32, {count});
  std::fill_n(reinterpret_cast<float*>(tensor.data), count, 1.0F);
  return tensor;
}

double best_rate(int64_t work, int repeats, const auto& body) {
  constexpr std::chrono::milliseconds kDuration(30);
  double best = 0;
  for (const Clock::time_point end = Clock::now() + kDuration; best == 0 || Clock::now() < end;) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < repeats; ++i) body();
    best = std::max(best, static_cast<double>(work * repeats) /
                              std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

// A deep product of a few rows that are all the same, with weights that repeat, so that it has no other
// costs.
class DeepProduct {
 public:
  static constexpr int64_t kRows = 96;
  static constexpr int64_t kPanels = GatheredProduct::kMostPanels;
  static constexpr int64_t kSegmentDepth = 64;
  static constexpr int64_t kSegments = 32;
  static constexpr int64_t kWords = kRows * kPanels * kPanel * kSegmentDepth * kSegments;

  GatheredProduct words() const {
    const auto* operands = reinterpret_cast<const float*>(operands_.data);
    return {operands,
            rows_,
            segments_,
            kPanels,
            operands,
            kSegmentDepth * kPanel,
            reinterpret_cast<float*>(sums_.data),
            kPanels * kPanel,
            false,
            operands,
            0};
  }

 private:
  ir::Tensor operands_ = ones(kPanels * kPanel * kSegmentDepth);
  ir::Tensor sums_ = ones(kRows * kPanels * kPanel);
  std::array<int64_t, kRows> rows_{};
  std::vector<Segment> segments_ = std::vector(kSegments, Segment{0, 0, kSegmentDepth});
};

}  // namespace

double float_rate(const InstructionSet& simd) {
  const DeepProduct product;
  return best_rate(DeepProduct::kWords, 1, [&] { simd.floats.multiply_gathered(product.words()); });
}

double integer_rate(const InstructionSet& simd) {
  const DeepProduct product;
  const std::array<int32_t, DeepProduct::kPanels * kPanel> starts{};
  return best_rate(DeepProduct::kWords * 4 / simd.codes.code_bytes, 4,
                   [&] { simd.codes.multiply({product.words(), 0, starts.data(), nullptr, true}); });
}

double read_rate(const InstructionSet& simd, int64_t bytes) {
  // Several streams at once keep more lines on their way.
  constexpr int64_t kStreams = 4;
  constexpr int64_t kPiece = 4 * kPanel;
  const int64_t pieces = bytes / kFloatBytes / kStreams / kPiece;
  const ir::Tensor buffer = ones(kStreams * pieces * kPiece);
  std::array<float, kPiece> sums;
  const PooledRows streams{Matrix::of_floats(reinterpret_cast<float*>(buffer.data), kPiece),
                           Matrix::of_floats(sums.data(), 0),
                           pieces,
                           kPiece,
                           kStreams,
                           pieces * kPiece,
                           1};
  const PoolLoop add = simd.find_pool(ir::Function::kAdd, ElementType::kFloat32);
  return best_rate(buffer.count() * kFloatBytes, 2, [&] { add(streams); });
}

}  // namespace tilefuse::cpu
