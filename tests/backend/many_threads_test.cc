// A decoder's steps must have a tile for every thread of a large machine, as far as their work goes.
#include "backend/cpu/kernels/kernels.h"
#include "backend/schedule/scheduler.h"
#include "ir/ops/matmul.h"
#include "ir/ops/paged_attention.h"
#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;

constexpr std::array kThreads{8, 32, 96};

// A plan of one step, whose inputs after the first `run_time` are constants of zeros.
class Step {
 public:
  Step(const ir::Op& op, const std::vector<std::pair<ElementType, ir::Extents>>& inputs, size_t run_time) {
    std::vector<ir::Graph> graphs(1);
    ir::Graph& graph = graphs.front();
    ir::Values values;
    for (const auto& [type, shape] : inputs) {
      inputs_.push_back(ir::TensorView::dense(type, shape, nullptr));
      if (values.size() < run_time) {
        values.push_back(graph.add_input("", {type, ir::shape_of(shape)}));
        continue;
      }
      const ir::Tensor zeros = ir::Tensor::allocate(type, shape);
      std::fill_n(zeros.data, ir::byte_count(type, shape), std::byte{0});
      values.push_back(graph.add_constant(zeros));
    }
    ir::Value* result = graph.add(op, values);
    graph.add_output("y", result);
    output_ = ir::TensorView::dense(kFloat32, ir::fixed(result->shape()).value(), nullptr);
    ir::Remarks remarks;
    shards_ = schedule::make_plans(std::move(graphs), cpu::Device(simd()), {}, remarks);
  }

  // Of each phase. Binding reads no element.
  auto tiles(int threads) const {
    const runtime::Plan& plan = shards_.front();
    const cpu::KernelPointer kernel = cpu::make_tuned_kernel({plan, plan.steps.back(), simd(), threads});
    kernel->bind({inputs_, {&output_, 1}});
    return kernel->work().tiles;
  }

 private:
  static const cpu::InstructionSet& simd() { return cpu::default_instruction_set(); }

  std::vector<ir::TensorView> inputs_;
  ir::TensorView output_;
  runtime::Shards shards_;
};

// The layers of SmolLM2-135M, and the narrowest of Qwen3-4B.
TEST(ManyThreads, ShareEachMatMul) {
  ir::MatMul op;
  op.b = {.has_scale = true, .block = {32, 1}};
  op.int8_activations = true;
  for (const auto& [depth, columns] : std::vector<std::pair<int64_t, int64_t>>{
           {576, 960}, {576, 576}, {576, 3072}, {1536, 576}, {4096, 2560}}) {
    for (const int64_t rows : {1, 8, 128, 2048}) {
      const Step step(
          op, {{kFloat32, {rows, depth}}, {kInt4, {depth, columns}}, {kFloat32, {depth / 32, columns}}}, 1);
      for (const int threads : kThreads) {
        const auto [placing, multiplying, adding] = step.tiles(threads);
        // A tile of few rows is worth having for about 16 kB of weights.
        EXPECT_GE(multiplying, rows > 8 ? threads : std::min<int64_t>(threads, depth * columns >> 15))
            << rows << "x" << depth << "x" << columns << " on " << threads;
        EXPECT_GE(2 * placing, std::min<int64_t>(threads, rows)) << rows << "x" << depth << " on " << threads;
      }
    }
  }
}

TEST(ManyThreads, ShareAttention) {
  constexpr int64_t kContext = 2048, kDepth = 128, kBlock = 16, kBlocks = kContext / kBlock;
  for (const auto& [heads, members] : {std::pair<int64_t, int64_t>{3, 3}, {8, 4}}) {
    for (const int64_t tokens : {1, 128}) {
      const Step step(ir::PagedAttention{.context = kContext},
                      {{kFloat32, {tokens, heads, members, kDepth}},
                       {kFloat32, {tokens, heads, kDepth}},
                       {kFloat32, {tokens, heads, kDepth}},
                       {kFloat16, {heads, kBlocks, kDepth, kBlock}},
                       {kFloat16, {heads, kBlocks, kBlock, kDepth}},
                       {kInt64, {tokens}},
                       {kInt64, {tokens}},
                       {kInt64, {tokens}},
                       {kInt64, {1, kBlocks}}},
                      ir::PagedAttention::kInputCount);
      // One token's keys are shared out in chunks of 256.
      for (const int threads : kThreads)
        EXPECT_GE(step.tiles(threads)[1], std::min<int64_t>(threads, tokens * heads * kContext / 256))
            << tokens << " tokens, " << heads << " heads, on " << threads;
    }
  }
}

}  // namespace
}  // namespace tilefuse::test
