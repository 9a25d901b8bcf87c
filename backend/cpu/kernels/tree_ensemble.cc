// Decision trees. A walk is a chain of dependent loads whose branches cannot be predicted, so several walks
// take their steps together, by arithmetic. Each row combines the trees in their order, however it is walked.
#include "ir/ops/tree_ensemble.h"

#include <cmath>

#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/tiling.h"

namespace tilefuse::cpu {
namespace {

using Op = ir::TreeEnsemble;
using ir::checked_index;

// Walks that go together: enough to fill the twenty or so cycles that one step takes.
constexpr int64_t kWalks = 16;
// Testing whether they have all ended costs a third of a step.
constexpr int64_t kStepsBetweenTests = 3;

template <class T>
std::span<const T> rows_of(const ir::TensorView& table) {
  return {reinterpret_cast<const T*>(table.data), static_cast<size_t>(table.shape[0])};
}

template <ir::Reduction kReduction, class T>
T combine(T total, T weight) {
  if (kReduction == ir::Reduction::kSum) return total + weight;
  if (std::isnan(weight)) return weight;
  return kReduction == ir::Reduction::kMin ? std::min(total, weight) : std::max(total, weight);
}

// A narrow ensemble has one weight in each leaf, as boosted trees do.
template <class T, ir::Reduction kReduction, bool kIsNarrow = false>
class TreeEnsembleKernel final : public TiledKernel {
 public:
  TreeEnsembleKernel(const KernelContext& context, const Op& op) : TiledKernel(context), op_(op) {}

  void run(const Tile& tile) const override {
    const Range rows = rows_[tile.index];
    T* values = reinterpret_cast<T*>(tile.scratch);
    T* totals = values + rows_.piece * features_.size();
    const auto values_of = [&](int64_t row) {
      return values + row / kWalks * kWalks * features_.size() + row % kWalks;
    };
    std::fill_n(totals, rows.size * op_.targets, static_cast<T>(op_.identity()));
    for (int64_t row = 0; row < rows.size; ++row) load_features(rows.begin + row, values_of(row));

    // A tree stays in the cache for all whole groups of rows. A row that is left walks several trees at once.
    const int64_t grouped = rows.size / kWalks * kWalks;
    for (const Op::Tree& tree : trees_.first(grouped > 0 ? trees_.size() : 0)) {
      for (int64_t row = 0; row < grouped; row += kWalks)
        walk</*kAcrossRows=*/true>({&tree, 1}, values_of(row), totals + row * op_.targets);
    }
    for (int64_t row = grouped; row < rows.size; ++row) {
      for (size_t tree = 0; tree < trees_.size(); tree += kWalks) {
        walk</*kAcrossRows=*/false>(trees_.subspan(tree, std::min<size_t>(kWalks, trees_.size() - tree)),
                                    values_of(row), totals + row * op_.targets);
      }
    }
    ir::copy_elements(ir::TensorView::dense(output_.type, {rows.size, op_.targets}, totals),
                      output_.narrowed(0, rows.begin, rows.size));
  }

 private:
  // The values of one feature for a group of rows lie side by side.
  void load_features(int64_t row, T* values) const {
    const T* x = reinterpret_cast<const T*>(x_.data) + row * x_.strides[0];
    for (const int32_t feature : features_) {
      const auto column = static_cast<int64_t>(checked_index(feature < 0 ? ~feature : feature, x_.shape[1]));
      *values = (feature < 0 ? -1 : 1) * x[column * x_.strides[1]];
      values += kWalks;
    }
  }

  // A group of rows down one tree, or one row down a group of trees. The tables are not trusted, but a check
  // is a branch that is never taken, and so stays out of the chain of loads.
  template <bool kAcrossRows>
  void walk(std::span<const Op::Tree> trees, const T* values, T* totals) const {
    const std::span<const Op::Node> nodes = nodes_;
    const T* thresholds = thresholds_;
    const size_t feature_count = features_.size();
    std::array<uint64_t, kWalks> at{};
    uint64_t depth = 0;
#pragma GCC unroll kWalks
    for (size_t i = 0; i < kWalks; ++i) {
      const Op::Tree& tree = trees[kAcrossRows || i >= trees.size() ? 0 : i];
      at[i] = checked_index(tree.root, nodes.size());
      depth = std::max<uint64_t>(depth, tree.depth);
    }
    checked_index(depth, nodes.size() + 1);

    for (uint64_t step = 1; step <= depth; ++step) {
#pragma GCC unroll kWalks
      for (size_t i = 0; i < kWalks; ++i) {
        const Op::Node& node = nodes[at[i]];
        const T value = values[checked_index(node.feature, feature_count) * kWalks + (kAcrossRows ? i : 0)];
        at[i] = checked_index(uint64_t{node.children} + (value >= thresholds[at[i]]), nodes.size());
      }
      if (step % kStepsBetweenTests != 0) continue;
      uint64_t moving = 0;
#pragma GCC unroll kWalks
      for (const uint64_t node : at) moving |= nodes[node].children ^ node;
      if (moving == 0) break;
    }

    const int64_t width = kIsNarrow ? 1 : width_;
#pragma GCC unroll kWalks
    for (size_t i = 0; i < kWalks; ++i) {
      if (!kAcrossRows && i == trees.size()) break;
      const uint64_t leaf = checked_index(nodes[at[i]].leaf, first_targets_.size());
      T* own = totals + (kAcrossRows ? i * op_.targets : 0) +
               checked_index(first_targets_[leaf], op_.targets - width + 1);
      for (int64_t j = 0; j < width; ++j) own[j] = combine<kReduction>(own[j], weights_[leaf * width + j]);
    }
  }

  Work divide(const ir::Evaluation& tensors) override {
    x_ = tensors.inputs[Op::kX];
    output_ = tensors.output();
    features_ = rows_of<int32_t>(tensors.inputs[Op::kFeatures]);
    trees_ = rows_of<Op::Tree>(tensors.inputs[Op::kTrees]);
    nodes_ = rows_of<Op::Node>(tensors.inputs[Op::kNodes]);
    thresholds_ = rows_of<T>(tensors.inputs[Op::kThresholds]).data();
    first_targets_ = rows_of<uint32_t>(tensors.inputs[Op::kFirstTargets]);
    weights_ = rows_of<T>(tensors.inputs[Op::kWeights]).data();
    width_ = tensors.inputs[Op::kWeights].shape[1];

    // A tile's rows stay in L1 while small trees pass by. A large tree is fetched for as many bytes of rows.
    constexpr int64_t kLeastWalks = 512;  // A few microseconds of work.
    const int64_t tree_count = std::max<int64_t>(std::ssize(trees_), 1);
    const int64_t row_bytes = (std::ssize(features_) + op_.targets) * int64_t{sizeof(T)};
    const auto tree_bytes = static_cast<int64_t>(nodes_.size() * (sizeof(Op::Node) + sizeof(T))) / tree_count;
    const int64_t cached =
        std::max(l1_cache_bytes() / 2, std::min(tree_bytes, l2_cache_bytes() / 2)) / row_bytes;
    const int64_t shared = std::max(ceil_div(x_.shape[0], threads()), kLeastWalks / tree_count);
    rows_ = Partition::even(x_.shape[0], std::min(cached, shared), kWalks);
    const int64_t scratch = rows_.piece * std::ssize(features_) + rows_[0].size * op_.targets;
    return {.tiles = {rows_.count()}, .scratch_floats = scratch * int64_t{sizeof(T)} / kFloatBytes};
  }

  const Op& op_;
  ir::TensorView x_;
  ir::TensorView output_;
  std::span<const int32_t> features_;
  std::span<const Op::Tree> trees_;
  std::span<const Op::Node> nodes_;
  const T* thresholds_ = nullptr;
  std::span<const uint32_t> first_targets_;
  const T* weights_ = nullptr;
  int64_t width_ = 0;
  Partition rows_;
};

template <class T>
KernelPointer make_for_type(const KernelContext& context, const Op& op) {
  using enum ir::Reduction;
  if (op.reduction == kSum && context.plan.values[context.step.inputs[Op::kWeights]].type.shape[1] == 1)
    return std::make_unique<TreeEnsembleKernel<T, kSum, /*kIsNarrow=*/true>>(context, op);
  switch (op.reduction) {
    case kMin: return std::make_unique<TreeEnsembleKernel<T, kMin>>(context, op);
    case kMax: return std::make_unique<TreeEnsembleKernel<T, kMax>>(context, op);
    default: return std::make_unique<TreeEnsembleKernel<T, kSum>>(context, op);
  }
}

}  // namespace

KernelPointer make_tree_ensemble(const KernelContext& context) {
  const auto* op = context.step.op.as<Op>();
  if (!op) return nullptr;
  for (const runtime::ValueId id : std::span(context.step.inputs).subspan(Op::kFeatures)) {
    const runtime::Value& table = context.plan.values[id];
    if (!table.layout.is_dense(table.type.shape)) return nullptr;
  }
  const bool is_double =
      context.plan.values[context.step.inputs[Op::kX]].type.element == ElementType::kFloat64;
  return is_double ? make_for_type<double>(context, *op) : make_for_type<float>(context, *op);
}

}  // namespace tilefuse::cpu
