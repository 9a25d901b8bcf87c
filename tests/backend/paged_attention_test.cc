#include "ir/ops/paged_attention.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "api/bridge.h"
#include "backend/cpu/device.h"
#include "backend/schedule/scheduler.h"
#include "runtime/local_ranks.h"
#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using enum ir::PagedAttention::Input;

struct Setting {
  int64_t heads = 2;
  int64_t members = 3;
  int64_t depth = 32;
  int64_t width = 32;
  int64_t window = 0;
  ElementType cache = kFloat32;
  int64_t angles = 0;
  bool is_interleaved = false;
};

struct Steps {
  int64_t block_size = 16;
  int64_t chunk = 1000;  // The tokens of each sequence in a step.
  int threads = 2;
  bool is_plain = false;
};

// Rows that int8 holds exactly, each under a scale of its own. Keys are those once they have been rotated.
std::vector<double> exact_in_int8(int64_t rows, int64_t length, bool are_keys) {
  std::vector<double> all;
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<double> codes;
    for (int64_t i = 0; i < length; ++i)
      codes.push_back(
          std::ldexp(i == row % length ? 127 : random_below(255) - 127, -5 - static_cast<int>(row % 3)));
    for (int64_t i = 0; i < length; ++i) {
      double rotated = 0;
      for (int64_t j = 0; j < 32 && i < length / 32 * 32; ++j)
        rotated += codes[i / 32 * 32 + j] / (std::popcount(static_cast<uint64_t>(i & j)) % 2 == 0 ? 32 : -32);
      all.push_back(are_keys && i < length / 32 * 32 ? rotated : codes[i]);
    }
  }
  return all;
}

// Two sequences of different lengths, whose keys and values are exact in any type of cache.
class PagedAttention : public OnEachInstructionSet {
 protected:
  static constexpr std::array<int64_t, 2> kLengths{531, 18};
  static constexpr int64_t kTokens = kLengths[0] + kLengths[1];

  void draw(const Setting& wanted) {
    setting = wanted;
    const auto [heads, members, depth, width, window, cache, angles, is_interleaved] = setting;
    queries = values_of(normal({kTokens, heads, members, depth}));
    keys = values_of(normal({kTokens, heads, depth}, kFloat16));
    values = values_of(normal({kTokens, heads, width}, kFloat16));
    if (cache != kInt8) return;
    keys = exact_in_int8(kTokens * heads, depth, /*are_keys=*/true);
    values = exact_in_int8(kTokens * heads, width, /*are_keys=*/false);
  }

  // Each pair is turned by some quarters of a circle, which is exact.
  double sine(int64_t token, int64_t channel, int64_t quarters_more = 0) const {
    const int64_t pair = setting.is_interleaved ? channel / 2 : channel % (setting.angles / 2);
    return std::array{0, 1, 0, -1}[(token * pair + token + quarters_more) % 4];
  }
  double cosine(int64_t token, int64_t channel) const { return sine(token, channel, 1); }

  // Gives the op what its rotary embedding will turn into this row.
  void turn_back(int64_t token, std::span<double> row) const {
    const int64_t pairs = setting.angles / 2;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t a = setting.is_interleaved ? 2 * pair : pair,
                    b = a + (setting.is_interleaved ? 1 : pairs);
      const double cos = cosine(token, a), sin = sine(token, a);
      std::tie(row[a], row[b]) = std::pair(row[a] * cos + row[b] * sin, row[b] * cos - row[a] * sin);
    }
  }

  Tensor expected() const {
    const auto [heads, members, depth, width, window, cache, angles, is_interleaved] = setting;
    std::vector<double> y(kTokens * heads * members * width);
    for (int64_t row = 0; row < kTokens * heads * members; ++row) {
      const int64_t token = row / members / heads, head = row / members % heads;
      const int64_t start = token < kLengths[0] ? 0 : kLengths[0];
      double total = 0;
      for (int64_t key = window > 0 ? std::max(start, token + 1 - window) : start; key <= token; ++key) {
        const double* own = &queries[row * depth];
        const double weight =
            std::exp(std::inner_product(own, own + depth, &keys[(key * heads + head) * depth], 0.0) / 4);
        total += weight;
        for (int64_t i = 0; i < width; ++i)
          y[row * width + i] += weight * values[(key * heads + head) * width + i];
      }
      for (int64_t i = 0; i < width; ++i) y[row * width + i] /= total;
    }
    return tensor_of({kTokens, heads, members, width}, y);
  }

  // The pools start as NaN, and the sequences' blocks alternate, from the last down.
  Tensor run(const Steps& steps) const {
    const auto [heads, members, depth, width, window, cache, angles, is_interleaved] = setting;
    const int64_t size = steps.block_size, table_width = ceil_div(kLengths[0], size),
                  blocks = 2 * table_width;
    const auto block_of = [&](int64_t sequence, int64_t column) {
      return blocks - 1 - 2 * column - sequence;
    };
    std::vector<double> tables;
    for (int64_t i = 0; i < blocks; ++i)
      tables.push_back(static_cast<double>(block_of(i / table_width, i % table_width)));
    const int64_t scale_bytes = cache == kInt8 ? 4 : 0;
    const Tensors pools{Tensor(cache, {heads, blocks, depth + scale_bytes, size}),
                        Tensor(cache, {heads, blocks, size, width + scale_bytes})};
    for (const Tensor& pool : pools) std::ranges::fill(pool.bytes(), std::byte{0xFF});

    const Tensor all(kFloat32, {kTokens, heads, members, width});
    for (int64_t first = 0; first < kLengths[0]; first += steps.chunk) {
      std::array<std::vector<double>, kInputCount> in;
      std::vector<double> cosines, sines;
      std::vector<int64_t> tokens;
      for (const int64_t sequence : {0, 1}) {
        for (int64_t position = first; position < std::min(first + steps.chunk, kLengths[sequence]);
             ++position) {
          const int64_t token = tokens.emplace_back(sequence * kLengths[0] + position);
          for (const auto& [input, source] :
               {std::pair{kQueries, &queries}, {kKeys, &keys}, {kValues, &values}}) {
            const int64_t each = std::ssize(*source) / kTokens;
            in[input].insert(in[input].end(), source->begin() + token * each,
                             source->begin() + (token + 1) * each);
            for (int64_t left = each; input != kValues && left > 0; left -= depth)
              turn_back(token, std::span(in[input]).last(left));
          }
          for (int64_t channel = 0; channel < angles; ++channel) {
            cosines.push_back(cosine(token, channel));
            sines.push_back(sine(token, channel));
          }
          in[kSlots].push_back(
              static_cast<double>(block_of(sequence, position / size) * size + position % size));
          in[ir::PagedAttention::kLengths].push_back(static_cast<double>(position + 1));
          in[kTableRows].push_back(static_cast<double>(sequence));
        }
      }
      const int64_t count = std::ssize(tokens);
      Tensors inputs{tensor_of({count, heads, members, depth}, in[kQueries]),
                     tensor_of({count, heads, depth}, in[kKeys]),
                     tensor_of({count, heads, width}, in[kValues]),
                     pools[0],
                     pools[1],
                     tensor_of({count}, in[kSlots], kInt64),
                     tensor_of({count}, in[ir::PagedAttention::kLengths], kInt64),
                     tensor_of({count}, in[kTableRows], kInt64),
                     tensor_of({2, table_width}, tables, kInt64)};
      if (angles > 0)
        inputs.insert(inputs.end(), {tensor_of({count, angles}, cosines), tensor_of({count, angles}, sines)});
      const Tensor y = step(inputs, steps);
      const int64_t each = heads * members * width;
      for (int64_t i = 0; i < count; ++i)
        std::ranges::copy(y.elements<float>().subspan(i * each, each),
                          all.elements<float>().begin() + tokens[i] * each);
    }
    return all;
  }

  Setting setting;
  std::vector<double> queries, keys, values;

 private:
  Tensor step(const Tensors& inputs, const Steps& steps) const {
    const ir::PagedAttention op{.scale = 0.25,
                                .window = setting.window,
                                .context = kLengths[0],
                                .has_rotary = setting.angles > 0,
                                .is_interleaved = setting.is_interleaved};
    const Tensor y(kFloat32, {inputs[0].shape()[0], setting.heads, setting.members, setting.width});
    const std::array outputs{api::view_of(y)};
    ir::Graph graph;
    std::vector<ir::TensorView> views;
    for (const Tensor& input : inputs)
      graph.add_input("", {input.type(), ir::shape_of(views.emplace_back(api::view_of(input)).shape)});
    if (steps.is_plain) {
      op.evaluate({views, outputs});
      return y;
    }
    graph.add_output("y", graph.add(op, graph.inputs()));
    std::vector<ir::Graph> graphs;
    graphs.push_back(std::move(graph));
    const cpu::Device device(simd());
    ir::Remarks remarks;
    runtime::LocalRanks ranks(
        std::make_shared<runtime::Shards>(schedule::make_plans(std::move(graphs), device, {}, remarks)),
        device, {.threads = steps.threads});
    ranks.bind(views, outputs);
    ranks.execute();
    return y;
  }
};

constexpr std::array<Setting, 8> kSettings{
    {{},
     {.heads = 1, .members = 1, .depth = 10, .width = 24, .cache = kFloat16, .angles = 6},
     {.depth = 40, .width = 48, .cache = kInt8, .angles = 40},
     {.heads = 1, .depth = 32, .width = 5, .window = 21, .cache = kInt8, .angles = 8, .is_interleaved = true},
     {.heads = 1, .members = 1, .depth = 7, .width = 80, .window = 300, .cache = kInt8},
     {.heads = 1, .members = 7, .depth = 3, .width = 16, .cache = kInt8},
     {.heads = 1, .members = 25, .depth = 4, .width = 16, .window = 300},
     {.members = 2, .depth = 16, .width = 48, .window = 5, .cache = kFloat16}}};

TEST_P(PagedAttention, AgreesWithAScalarLoop) {
  for (const Setting& one : kSettings) {
    draw(one);
    // Against int8, each of a chunk's 256 weights is rounded to 2^-15 of the largest.
    EXPECT_TRUE(is_close(run({}), expected(), one.cache == kInt8 ? 0x1p-10 : 1e-5)) << one.depth;
  }
}

TEST_P(PagedAttention, ANanReachesJustTheTokensThatSeeIt) {
  constexpr int64_t kSpoiled = 250, kWindow = 40;
  for (const ElementType cache : {kFloat16, kInt8}) {
    for (std::vector<double>* source : {&keys, &values}) {
      draw({.heads = 1, .members = 1, .depth = 16, .width = 16, .window = kWindow, .cache = cache});
      for (double& query : queries) query *= 100;  // Most weights are then 0.
      (*source)[kSpoiled * 16] = NAN;
      const Tensor y = run({});
      for (int64_t token = 0; token < kTokens; ++token)
        EXPECT_EQ(std::isnan(y.elements<float>()[token * 16]),
                  token >= kSpoiled && token < kSpoiled + kWindow);
    }
  }
}

TEST_P(PagedAttention, ThePlainDefinitionDoesToo) {
  draw({.members = 2, .depth = 3, .width = 2, .window = 40, .cache = kFloat16});
  EXPECT_TRUE(is_close(run({.block_size = 7, .chunk = 200, .is_plain = true}), expected()));
  draw({.heads = 1, .members = 1, .depth = 34, .width = 3, .window = 9, .cache = kInt8, .angles = 4});
  EXPECT_TRUE(is_close(run({.block_size = 7, .chunk = 200, .is_plain = true}), expected()));
}

TEST_P(PagedAttention, BitsDependOnNeitherBlocksNorStepsNorThreads) {
  for (const Setting& one : kSettings) {
    draw(one);
    const std::string whole = bytes_of(run({.threads = 1}));
    for (const Steps& steps : {Steps{16, 1, 2}, {1, 100, 2}, {3, 5, 3}, {48, 7, 1}, {300, 255, 2}})
      EXPECT_TRUE(bytes_of(run(steps)) == whole) << one.depth << " in blocks of " << steps.block_size;
  }
}

TILEFUSE_ON_EACH_INSTRUCTION_SET(PagedAttention);

}  // namespace
}  // namespace tilefuse::test
