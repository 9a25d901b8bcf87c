// Fourier in float32. Threads share the signals, and transform four at a time where they can.
#include <bit>
#include <tuple>

#include "backend/cpu/fourier/fft.h"
#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"
#include "ir/ops/fourier.h"

namespace tilefuse::cpu {
namespace {

template <class T>
constexpr int64_t kLanes = int64_t{sizeof(T)} / kFloatBytes;

// One signal of a tensor for each lane of T.
template <class T>
class Signals {
 public:
  Signals(const ir::TensorView& view, int64_t first)
      : sample_stride_(view.strides[view.rank() - 2]), part_stride_(view.strides.back()) {
    const ir::Extents batch = view.shape.first(view.rank() - 2);
    for (int64_t lane = 0; lane < kLanes<T>; ++lane)
      starts_[lane] = reinterpret_cast<float*>(view.data) + view.offset_of(ir::index_at(batch, first + lane));
  }

  T get(int64_t sample, int64_t part) const {
    const int64_t offset = sample * sample_stride_ + part * part_stride_;
    return std::apply([&](const auto... starts) { return T{starts[offset]...}; }, starts_);
  }
  void set(int64_t sample, int64_t part, T values) const {
    const auto lanes = std::bit_cast<std::array<float, kLanes<T>>>(values);
#pragma GCC unroll 4
    for (int64_t lane = 0; lane < kLanes<T>; ++lane)
      starts_[lane][sample * sample_stride_ + part * part_stride_] = lanes[lane];
  }

 private:
  std::array<float*, kLanes<T>> starts_{};
  int64_t sample_stride_;
  int64_t part_stride_;
};

class FourierKernel final : public TiledKernel {
 public:
  FourierKernel(const KernelContext& context, const ir::Fourier& op) : TiledKernel(context), op_(op) {}

  void run(const Tile& tile) const override {
    const Range signals = signals_[tile.index];
    const int64_t in_vectors = signals.size / kLanes<Float4> * kLanes<Float4>;
    for (int64_t i = 0; i < in_vectors; i += kLanes<Float4>) transform<Float4>(signals.begin + i, tile);
    for (int64_t i = in_vectors; i < signals.size; ++i) transform<float>(signals.begin + i, tile);
  }

 private:
  enum View : size_t { kInput, kOutput };

  Work divide(const ir::Evaluation& tensors) override {
    views_ = {tensors.inputs[0], tensors.output()};
    ir::coalesce_axes(views_, 2, 3);
    const size_t axis = views_[kInput].rank() - 2;
    length_ = op_.length.evaluate(tensors.symbols);
    given_ = std::min(views_[kInput].shape[axis], op_.input_count().evaluate(tensors.symbols));
    wanted_ = views_[kOutput].shape[axis];
    is_complex_ = views_[kInput].shape.back() == 2;
    is_halved_ = !is_complex_ && !op_.gives_reals() && length_ % 2 == 0;

    const int64_t points = is_halved_ ? length_ / 2 : length_;
    if (!fft_ || fft_->length() != points) fft_.emplace(points);
    if (is_halved_ && std::ssize(roots_) != points + 1) roots_ = roots_of_unity(length_, points + 1);

    // A tile has enough points to be worth handing out. Vectors pay until their buffers outgrow the caches.
    constexpr int64_t kPointsInTile = 1 << 13;
    constexpr int64_t kLongestInVectors = 1 << 16;
    const int64_t size = fft_->buffer_size();
    const int64_t count = views_[kInput].shape.first(axis).product();
    const int64_t lanes = size <= kLongestInVectors ? kLanes<Float4> : 1;
    signals_ = {count, round_up(ceil_div(kPointsInTile, size), lanes)};
    // Two buffers of complex numbers.
    return {.tiles = {signals_.count()}, .scratch_floats = lanes * size * 2 * 2};
  }

  template <class T>
  void transform(int64_t first, const Tile& tile) const {
    auto* buffer = reinterpret_cast<Complex<T>*>(tile.scratch);
    load(Signals<T>(views_[kInput], first), buffer);
    const Complex<T>* spectrum = fft_->transform(buffer, buffer + fft_->buffer_size());
    store(spectrum, Signals<T>(views_[kOutput], first));
  }

  // The inverse is the forward transform between two conjugations, one here and one in `store`.
  template <class T>
  void load(const Signals<T>& from, Complex<T>* to) const {
    if (is_halved_) {
      for (int64_t k = 0; k < given_ / 2; ++k) to[k] = {from.get(2 * k, 0), from.get(2 * k + 1, 0)};
      std::fill(to + given_ / 2, to + length_ / 2, Complex<T>{});
      if (given_ % 2 == 1) to[given_ / 2].real = from.get(given_ - 1, 0);
      return;
    }
    const float sign = op_.inverse ? -1 : 1;
    for (int64_t k = 0; k < given_; ++k) to[k] = {from.get(k, 0), is_complex_ ? from.get(k, 1) * sign : T{}};
    std::fill(to + given_, to + length_, Complex<T>{});
    if (!op_.gives_reals()) return;
    to[0].imaginary = T{};
    if (length_ % 2 == 0) to[length_ / 2].imaginary = T{};
    for (int64_t k = 1; 2 * k < length_; ++k) to[length_ - k] = to[k].conjugate();
  }

  template <class T>
  void store(const Complex<T>* spectrum, const Signals<T>& to) const {
    const float scale = (is_halved_ ? 0.5F : 1) / static_cast<float>(op_.inverse ? length_ : 1);
    const float imaginary_scale = op_.inverse ? -scale : scale;
    const bool has_imaginary_parts = !op_.gives_reals();
    const auto put = [&](int64_t k, const Complex<T>& z) {
      to.set(k, 0, z.real * scale);
      if (has_imaginary_parts) to.set(k, 1, z.imaginary * imaginary_scale);
    };
    if (!is_halved_) {
      for (int64_t k = 0; k < wanted_; ++k) put(k, spectrum[k]);
      return;
    }
    // The spectra of the even and the odd samples are each symmetric, which tells them apart.
    const int64_t half = length_ / 2;
    for (int64_t k = 0; k <= half; ++k) {
      const bool is_end = k == 0 || k == half;
      const Complex<T> z = spectrum[is_end ? 0 : k];
      const Complex<T> mirror = spectrum[is_end ? 0 : half - k].conjugate();
      Complex<T> bin = (z + mirror) + (z - mirror).over_i() * roots_[k];
      if (is_end) bin.imaginary = T{};
      put(k, bin);
      if (!is_end && !op_.one_sided) put(length_ - k, bin.conjugate());
    }
  }

  const ir::Fourier& op_;
  std::array<ir::TensorView, 2> views_;
  int64_t length_ = 0;
  int64_t given_ = 0;   // The samples that are read.
  int64_t wanted_ = 0;  // And written.
  bool is_complex_ = false;
  // A real signal of even length is transformed as half as many complex points, each made of two samples.
  bool is_halved_ = false;
  std::optional<Fft> fft_;
  Twiddles roots_;  // Of the whole length, if it is halved.
  Partition signals_;
};

}  // namespace

KernelPointer make_fourier(const KernelContext& context) {
  const auto* op = context.step.op.as<ir::Fourier>();
  if (!op || context.plan.values[context.step.inputs.front()].type.element != ElementType::kFloat32)
    return nullptr;
  return std::make_unique<FourierKernel>(context, *op);
}

}  // namespace tilefuse::cpu
