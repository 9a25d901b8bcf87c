#include "backend/cuda/accelerator.h"

#include <algorithm>

#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/steps/steps.h"

namespace tilefuse::cuda {
namespace {

class Accelerator final : public runtime::Accelerator {
 public:
  explicit Accelerator(Gpu gpu) : gpu_(std::move(gpu)) {}

  int ordinal() const override { return gpu_.ordinal; }
  void* stream() const override { return stream_.handle(); }

  int64_t free_bytes() const override {
    const Gpu::Scope scope(gpu_);
    return gpu_.free_bytes();
  }

  Memory allocate(int64_t bytes) const override {
    const Gpu::Scope scope(gpu_);
    return gpu_.allocate(bytes);
  }

  bool is_device_memory(const std::byte* address) const override {
    const Gpu::Scope scope(gpu_);
    return Gpu::holder_of(address).has_value();
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) const override {
    const Gpu::Scope scope(gpu_);
    stream_.copy(to, from, bytes);
    stream_.finish();
  }

  void synchronize() const override {
    const Gpu::Scope scope(gpu_);
    stream_.finish();
  }

  void upload(const ir::TensorView& from, const ir::TensorView& to) override {
    if (to.count() == 0) return;
    const Gpu::Scope scope(gpu_);
    const auto staged = ir::TensorView::dense(to.type, to.shape, pinned(ir::byte_count(to.type, to.shape)));
    ir::copy_elements(from, staged);
    const Move kernel = copying(staged, to);
    launch(kernel, grid_of(kernel));
    stream_.finish();
  }

  void find_largest(const ir::TensorView& matrix, int64_t count, std::span<float> values,
                    std::span<int64_t> positions) override {
    constexpr int64_t kSliceColumns = 8 * kMostThreads;
    constexpr int64_t kKeyBytes = sizeof(uint64_t);
    const Gpu::Scope scope(gpu_);
    log_choice("top_logits");
    const int64_t rows = matrix.shape[0];
    const int64_t slices = ceil_div(matrix.shape[1], kSliceColumns);
    const int64_t finalists = slices * count;
    auto* const of_slices = &at<uint64_t>(
        scratch_.reserve(rows * finalists * kKeyBytes, [&](int64_t bytes) { return gpu_.allocate(bytes); }));
    const std::span keys(&at<uint64_t>(pinned(rows * count * kKeyBytes)), rows * count);
    launch(TopOfSlices{&at<float>(matrix.data), nullptr, matrix.strides[0], matrix.shape[1], kSliceColumns,
                       slices, count, of_slices},
           {rows * slices, kMostThreads, kReductionBytes});
    launch(TopOfSlices{nullptr, of_slices, finalists, finalists, finalists, 1, count, keys.data()},
           {rows, kMostThreads, kReductionBytes});
    stream_.finish();

    for (int64_t row = 0; row < rows; ++row)
      std::ranges::sort(keys.subspan(row * count, count), {}, RankKey::position);
    std::ranges::transform(keys, values.begin(), RankKey::value);
    std::ranges::transform(keys, positions.begin(), RankKey::position);
  }

 private:
  std::byte* pinned(int64_t bytes) {
    return pinned_.reserve(bytes, [&](int64_t size) { return gpu_.allocate_pinned(size); });
  }

  template <class Kernel>
  void launch(const Kernel& kernel, const Grid& grid) const {
    if (grid.blocks > 0) stream_.launch(entry_of<Kernel>(), grid, &kernel);
  }

  const Gpu gpu_;
  const Stream stream_{gpu_};
  GrowingBuffer pinned_;
  GrowingBuffer scratch_;
};

}  // namespace

std::unique_ptr<runtime::Accelerator> open_accelerator(int rank) {
  const Gpu gpu = Gpu::for_rank(rank);
  const Gpu::Scope scope(gpu);
  return std::make_unique<Accelerator>(gpu);
}

}  // namespace tilefuse::cuda
