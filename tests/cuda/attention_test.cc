#include <cfloat>
#include <cmath>
#include <cstdlib>

#include "tests/cuda/gpu.h"
#include "tilefuse/generator.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Attention = OnGpu;
using Decoding = OnGpu;
using Large = OnGpu;
using Tokens = std::vector<int64_t>;

Model attention(ElementType type, const std::string& weights = "w = Identity(p)") {
  return Model(fmt::format(
      R"(({0}[b, h, m, d] q, {0}[b, g, n, d] k, {0}[b, g, n, e] v, {0}[b, 1, r, n] mask) => (y) <{1}, {2}> {{
      t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  u = Mul(s, scale)  masked = Add(u, mask)  p = Softmax(masked)  {3}  y = MatMul(w, v) }})",
      onnx_type(type), weight("scale", tensor_of({}, {0.125}, type)),
      weight("zero", tensor_of({}, {0}, type)), weights));
}

Tensors operands(ElementType type, const std::array<int64_t, 5>& sizes) {
  const auto [heads, queries, keys, depth, width] = sizes;
  return {normal({2, heads, queries, depth}, type), normal({2, 1, keys, depth}, type),
          normal({2, 1, keys, width}, type), normal({2, 1, queries, keys}, type)};
}

TEST_F(Attention, TakesAnySizes) {
  for (const ElementType type : {kFloat32, kFloat16}) {
    const Model model = attention(type);
    ASSERT_EQ(model.steps(), Strings{"Attention"});
    for (const auto& sizes : {std::array<int64_t, 5>{1, 1, 1, 1, 1},
                              {1, 1, 300, 32, 32},
                              {2, 70, 67, 18, 7},
                              {1, 5, 40, 150, 200},
                              {1, 40, 9, 128, 100},
                              {1, 3, 0, 8, 8}})
      ASSERT_TRUE(agrees_on_gpu(model, operands(type, sizes), 2 * tolerance_for(type)))
          << name_of(type) << " " << sizes[2];
  }
}

TEST_F(Attention, MaskedRowsAreAsSoftmaxHasThem) {
  Tensors inputs = operands(kFloat32, {1, 5, 130, 8, 8});
  std::map<int64_t, double> mask{{3 * 130 + 7, NAN}, {4 * 130 + 99, INFINITY}};
  for (int64_t key = 0; key < 130; ++key)
    mask.insert({{key, -INFINITY}, {130 + key, -FLT_MAX}, {260 + key, key < 128 ? -INFINITY : 0}});
  inputs[3] = with(inputs[3], mask);
  EXPECT_TRUE(agrees_on_gpu(attention(kFloat32), inputs));
  EXPECT_TRUE(agrees_on_gpu(attention(kFloat32, "bad = IsNaN(p) w = Where(bad, zero, p)"), inputs));
}

TEST_F(Large, AttentionMatchesTheCpu) {
  const Model model = attention(kFloat32);
  for (const auto& sizes :
       {std::array<int64_t, 5>{12, 515, 515, 64, 64}, {8, 300, 700, 128, 128}, {4, 1, 5000, 64, 64}}) {
    const Tensors inputs = operands(kFloat32, sizes);
    ASSERT_TRUE(gives(model.compile(for_gpu()), inputs, model.run(inputs))) << sizes[1];
  }
}

std::filesystem::path exported(const std::string& name) {
  const char* folder = std::getenv("TILEFUSE_EXPORTS");
  return std::filesystem::path(folder ? folder : TILEFUSE_SOURCE_DIR "/tests/command/exports") /
         (name + ".onnx");
}

TEST_F(Decoding, AnEncoderStaysOnTheGpu) {
  for (const std::string name : {"bert", "bert_sdpa"}) {
    const Reference reference(exported(name));
    Tensors inputs;
    for (const TensorInfo& input : reference.inputs())
      inputs.push_back(integers({2, 9}, 0, input.name == "input_ids" ? 99 : 1));
    EXPECT_TRUE(gives(compile(exported(name), for_gpu()), inputs, reference.run(inputs))) << name;
  }
}

std::vector<Tokens> generate(const Plan& plan, const std::vector<Tokens>& prompts,
                             const GeneratorOptions& options) {
  Generator generator(plan, options);
  for (const Tokens& prompt : prompts) generator.add({.prompt = prompt, .max_new_tokens = 6});
  std::vector<Tokens> answers(prompts.size());
  while (!generator.is_idle()) {
    for (const Progress& progress : generator.step())
      std::ranges::copy(progress.tokens, std::back_inserter(answers[progress.sequence]));
  }
  return answers;
}

TEST_F(Decoding, GeneratesTheTokensOfTheCpu) {
  std::vector<Tokens> prompts{Tokens(70), Tokens(3), Tokens(11)};
  for (Tokens& prompt : prompts) std::ranges::generate(prompt, [] { return random_below(100); });
  const std::vector<std::tuple<std::string, CompileOptions, GeneratorOptions>> cases{
      {"llama", {}, {.kv_blocks = 40, .kv_block_size = 5}},
      {"llama", {.kv_type = kFloat16, .tensor_parallel = 2}, {.kv_blocks = 16}},
      {"gemma2", {}, {.kv_blocks = 16, .speculate = 2}},
      {"gpt2", {}, {.kv_blocks = 16}},
      {"llama_genai_int4", {.quantize = {.activations = Activations::kFloat}}, {.kv_blocks = 16}}};
  for (auto [name, options, generating] : cases) {
    options.paged_kv = true;
    const Plan plan = compile(exported(name), for_gpu(options));
    EXPECT_EQ(steps_on_host(plan), Strings()) << name;
    EXPECT_EQ(generate(plan, prompts, generating),
              generate(compile(exported(name), options), prompts, generating))
        << name;
  }
}

TEST_F(Decoding, ASessionKeepsItsCacheOnTheHostAndRefusesABadSlot) {
  const auto row = [](const std::vector<double>& values) {
    return tensor_of({std::ssize(values)}, values, kInt64);
  };
  const auto inputs_with = [&](double last_slot) {
    Tensors inputs{row({5, 6, 7}), row({0, 1, 2}),
                   row({1, 2, 3}), row({2, 3, last_slot}),
                   row({0, 0, 0}), tensor_of({1, 2}, {1, 0}, kInt64),
                   row({2})};
    for (int layer = 0; layer < 2; ++layer)
      inputs.insert(inputs.end(), {Tensor(kFloat32, {2, 2, 16, 2}), Tensor(kFloat32, {2, 2, 2, 16})});
    for (const Tensor& pool : std::span(inputs).subspan(7)) std::ranges::fill(pool.bytes(), std::byte{0xFF});
    return inputs;
  };
  const Plan plan = compile(exported("llama"), for_gpu({.paged_kv = true}));
  const Tensors on_cpu = inputs_with(0);
  const Tensors on_gpu = inputs_with(0);
  EXPECT_TRUE(gives(plan, on_gpu, Session(compile(exported("llama"), {.paged_kv = true})).run(on_cpu)));
  for (size_t pool = 7; pool < on_cpu.size(); ++pool) EXPECT_TRUE(is_close(on_gpu[pool], on_cpu[pool]));
  EXPECT_TRUE(fails([&] { Session(plan).run(inputs_with(4)); }, ErrorKind::kInvalidArgument,
                    {"slot_mapping holds 4", "from -1 to 3"}));
}

TEST_F(Decoding, TooLargeACacheIsRefused) {
  const Plan plan = compile(exported("llama"), for_gpu({.paged_kv = true}));
  EXPECT_TRUE(fails([&] { Generator(plan, {.kv_blocks = 1 << 30}); }, ErrorKind::kOutOfMemory,
                    {"a cache of 1073741824 blocks", "on GPU 0"}));
}

Model advance(const std::string& type, const std::string& attributes, bool has_drafts) {
  return Model(
      fmt::format("({0}[r] t, {0}[q, w] s, {0}[r] p, {0}[r] l, {0}[r] m, {0}[n, b] tables{1}) => (a, b, c, "
                  "d) {{ a, b, c, d = ai.tilefuse.AdvanceStep<{2}>(t, s, p, l, m, tables{3}) }}",
                  type, has_drafts ? fmt::format(", {0}[q, 2] drafts, {0}[q] accepted", type) : "",
                  attributes, has_drafts ? ", drafts, accepted" : ""));
}

TEST_F(Decoding, AdvancesPlainlyAndWithDrafts) {
  for (const ElementType type : {kInt32, kInt64}) {
    const auto some = [&](const Shape& shape) { return integers(shape, 0, 15, type); };
    const Tensors plain{some({300}), some({290, 1}), some({300}), some({300}), some({300}), some({290, 4})};
    EXPECT_TRUE(agrees_on_gpu(advance(onnx_type(type), "block_size = 4", false), plain));
    EXPECT_TRUE(
        agrees_on_gpu(advance(onnx_type(type), R"(block_size = 4, addressing = "strided")", false), plain));
    const Tensors drafted{some({6}),    tensor_of({2, 3}, {4, -1, -1, 5, 6, 7}, type),
                          some({6}),    some({6}),
                          some({6}),    some({2, 5}),
                          some({2, 2}), tensor_of({2}, {0, 2}, type)};
    EXPECT_TRUE(agrees_on_gpu(advance(onnx_type(type), "block_size = 4", true), drafted));
  }
}

TEST_F(Decoding, AdvancesInPlaceAndRefusesWhatDoesNotFit) {
  const auto one = [](double value, const Shape& shape = {1}) { return tensor_of(shape, {value}, kInt32); };
  Session session(advance("int32", "block_size = 4", false).compile(for_gpu()));
  const Tensors state{one(0), one(9, {1, 1}), one(0), one(1), one(0), one(5, {1, 1})};
  const Tensors outputs{state[0], state[2], state[3], state[4]};
  for (const double slot : {21, 22, 23}) {
    session.run(state, outputs);
    EXPECT_EQ(values_of(state[4]).front(), slot);
  }
  EXPECT_TRUE(fails([&] { session.run(state); }, ErrorKind::kInvalidArgument,
                    {"sequence 0 is at position 4", "1 blocks of 4"}));
  EXPECT_TRUE(
      fails([&] { session.run(Tensors{state[0], state[1], one(0), one(1), one(0), one(1 << 30, {1, 1})}); },
            ErrorKind::kInvalidArgument, {"slot_mapping would be 4294967297", "int32"}));
}

}  // namespace
}  // namespace tilefuse::test
