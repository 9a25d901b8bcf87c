#include <fmt/ranges.h>

#include <cmath>

#include "tests/cuda/gpu.h"
#include "tilefuse/generator.h"
#include "tilefuse/gpu_memory.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using Decoding = OnGpu;
using Tokens = std::vector<int64_t>;

Tokens random_tokens(size_t count) {
  Tokens tokens(count);
  std::ranges::generate(tokens, [] { return random_below(50); });
  return tokens;
}

std::vector<Request> requests_of(std::initializer_list<size_t> lengths, Request request = {}) {
  std::vector<Request> requests;
  request.max_new_tokens = 6;
  for (const size_t length : lengths) {
    request.prompt = random_tokens(length);
    requests.push_back(request);
  }
  return requests;
}

struct Answers {
  std::vector<Tokens> tokens;
  std::vector<std::optional<Finish>> finishes;
  std::vector<double> logprobs;
  int64_t cached_tokens = 0;
};

Answers generate(const Plan& plan, const std::vector<Request>& requests, const GeneratorOptions& options) {
  Generator generator(plan, options);
  for (const Request& request : requests) generator.add(request);
  Answers answers{std::vector<Tokens>(requests.size()), std::vector<std::optional<Finish>>(requests.size())};
  while (!generator.is_idle()) {
    for (const Progress& progress : generator.step()) {
      std::ranges::copy(progress.tokens, std::back_inserter(answers.tokens[progress.sequence]));
      answers.finishes[progress.sequence] = progress.finish;
      for (const TokenLogprob& one : progress.logprobs) answers.logprobs.push_back(one.logprob);
    }
  }
  answers.cached_tokens = generator.statistics().cached_tokens;
  return answers;
}

// Every step must be on the GPU, and the tokens, their log-probabilities and the ends must be the CPU's.
Answers expect_as_on_cpu(const std::filesystem::path& model, CompileOptions options,
                         const std::vector<Request>& requests, const GeneratorOptions& generating) {
  SCOPED_TRACE(model.string());
  options.paged_kv = true;
  const Plan plan = compile(model, for_gpu(options));
  EXPECT_EQ(steps_on_host(plan), Strings());
  const Answers expected = generate(compile(model, options), requests, generating);
  Answers actual = generate(plan, requests, generating);
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_EQ(actual.finishes, expected.finishes);
  const auto as_tensor = [](const Answers& answers) {
    return tensor_of({std::ssize(answers.logprobs)}, answers.logprobs);
  };
  EXPECT_TRUE(is_close(as_tensor(actual), as_tensor(expected), 1e-4));
  return actual;
}

TEST_F(Decoding, GeneratesTheTokensOfTheCpu) {
  const std::vector<std::tuple<std::string, CompileOptions, GeneratorOptions>> cases{
      {"llama.onnx", {}, {.kv_blocks = 40, .kv_block_size = 5}},
      {"llama.onnx", {.kv_type = kFloat16, .tensor_parallel = 2}, {}},
      {"gemma2.onnx", {}, {.kv_blocks = 16, .speculate = 2}},
      {"gpt2.onnx", {}, {.kv_blocks = 16}},
      {"llama_genai_int4.onnx", {.quantize = {.activations = Activations::kFloat}}, {.kv_blocks = 16}}};
  for (const auto& [name, options, generating] : cases)
    expect_as_on_cpu(exported(name), options, requests_of({70, 3, 11}), generating);
}

TEST_F(Decoding, ExpertsSinksAndBiases) {
  const std::vector<Request> requests = requests_of({19, 2}, {.logprobs = 0});
  expect_as_on_cpu(exported("gpt_oss/model.onnx"), {}, requests, {});
  expect_as_on_cpu(exported("qwen3_moe/model.onnx"), {.tensor_parallel = 2}, requests, {});
  expect_as_on_cpu(exported("bloom/model.onnx"), {}, requests_of({70, 2}, {.logprobs = 0}), {});
}

TEST_F(Decoding, AttendsToAnEncoder) {
  std::vector<Request> requests = requests_of({1, 3}, {.logprobs = 0});
  for (int64_t length = 7; Request& request : requests)
    request.encoder_inputs.emplace("input_ids", integers({length *= 2}, 0, 49));
  expect_as_on_cpu(exported("t5/decoder_model_merged.onnx"), {}, requests,
                   {.kv_blocks = 20, .kv_block_size = 5});
}

TEST_F(Decoding, CalibratedFormats) {
  for (const std::string format : {"int3", "int5", "int6"}) {
    CompileOptions options{.quantize = {.format = format, .activations = Activations::kFloat}};
    options.quantize.calibration = {{{"input_ids", integers({4, 20}, 0, 99)}}};
    expect_as_on_cpu(exported("gemma2.onnx"), options, requests_of({5}, {.logprobs = 0}), {});
  }
}

// A convolution and then a delta rule, each with a state, and no attention. `head` makes its logits.
Model recurrent_decoder(const Tensor& head) {
  const auto dense = [](const std::string& name, int64_t columns) {
    return weight(name, normal({16, columns}, kFloat32, 0.25));
  };
  const Strings weights{weight("table", normal({50, 16})),
                        weight("taps", normal({16, 1, 4}, kFloat32, 0.5)),
                        weight("shift", normal({16})),
                        dense("wq", 160),
                        dense("wk", 80),
                        dense("wv", 6),
                        dense("wd", 2),
                        dense("wr", 2),
                        weight("head", head)};
  return Model(fmt::format(
      R"((int64[batch, sequence] input_ids, float[batch, 16, 3] past_conv, float[batch, 2, 40, 3] past_state)
      => (logits, present_conv, present_state) <float short = {{0.15}}, float fastest = {{-0.2}}, {}> {{
      x = Gather(table, input_ids)  channels = Transpose<perm = [0, 2, 1]>(x)
      c, present_conv = com.microsoft.CausalConvWithState<activation = "silu">(channels, taps, shift, past_conv)
      h = Transpose<perm = [0, 2, 1]>(c)  q = MatMul(h, wq)  k0 = MatMul(h, wk)  k1 = Tanh(k0)  k = Mul(k1, short)
      v = MatMul(h, wv)  d0 = MatMul(h, wd)  d1 = Sigmoid(d0)  d = Mul(d1, fastest)  r0 = MatMul(h, wr)  r = Sigmoid(r0)
      o, present_state = com.microsoft.LinearAttention<q_num_heads = 4, kv_num_heads = 2, scale = 0.5,
          update_rule = "gated_delta">(q, k, v, past_state, d, r)
      logits = MatMul(o, head) }})",
      fmt::join(weights, ", ")));
}

TEST_F(Decoding, RecurrentStatesAndPrefixesThatAreReused) {
  const Model recurrent = recurrent_decoder(normal({12, 50}));
  std::vector<Request> requests = requests_of({18}, {.logprobs = 0});
  requests.push_back(requests.front());
  requests.back().prompt.push_back(7);
  for (const std::filesystem::path& model : {recurrent.path(), exported("llama.onnx")})
    EXPECT_EQ(expect_as_on_cpu(model, {}, requests, {.kv_block_size = 4, .max_sequences = 1}).cached_tokens,
              16);
  expect_as_on_cpu(recurrent.path(), {}, requests_of({9, 1, 4}, {.logprobs = 0}),
                   {.prompt_chunk = 5, .speculate = 2});
}

TEST_F(Decoding, LinearAttentionWithoutSlots) {
  for (const std::string rule : {"gated", "gated_delta"}) {
    const Model model(fmt::format(
        R"((float[2, t, 160] q, float[2, t, 80] k, float[2, t, 6] v, float[2, 2, 40, 3] s, float[2, t, 80] d, float[2, t, 2] r)
        => (y, last) {{ y, last = com.microsoft.LinearAttention<q_num_heads = 4, kv_num_heads = 2, update_rule = "{}">(q, k, v, s, d{}) }})",
        rule, rule == "gated" ? "" : ", r"));
    for (const int64_t tokens : {0, 5}) {
      EXPECT_TRUE(agrees_on_gpu(
          model, {normal({2, tokens, 160}), normal({2, tokens, 80}, kFloat32, 0.15), normal({2, tokens, 6}),
                  normal({2, 2, 40, 3}), normal({2, tokens, 80}, kFloat32, 0.1), normal({2, tokens, 2})}))
          << rule << " " << tokens;
    }
  }
}

TEST_F(Decoding, ASlotOfAStateIsChecked) {
  const Plan plan = recurrent_decoder(normal({12, 50})).compile(for_gpu({.paged_kv = true}));
  Session session(plan);
  const auto run = [&](double read, double write) {
    Tensors inputs;
    for (const TensorInfo& input : plan.inputs()) {
      Shape shape;
      for (const Axis& axis : input.shape) shape.push_back(axis.size.value_or(1));
      const double value = input.name == "state_reads" ? read : input.name == "state_writes" ? write : 0;
      inputs.push_back(input.type == kInt64 ? tensor_of(shape, {value}, kInt64) : normal(shape));
    }
    session.run(inputs);
  };
  EXPECT_TRUE(
      fails([&] { run(1, 0); }, ErrorKind::kInvalidArgument, {"state_reads holds 1", "from -2 to 0"}));
  EXPECT_TRUE(
      fails([&] { run(0, -2); }, ErrorKind::kInvalidArgument, {"state_writes holds -2", "from -1 to 0"}));
  EXPECT_TRUE(fails([&] { run(-1, 0); }, ErrorKind::kInvalidArgument, {"the first token continue"}));
  EXPECT_NO_THROW(run(0, 0));
}

// Its logits are rows of a table, so both devices have the same bits, with many ties. They span several
// slices.
TEST_F(Decoding, PicksAndDrawsTheTokensOfTheCpu) {
  constexpr int64_t kVocabulary = 4500;
  constexpr int64_t kSpoiled = 8;  // From this token on, the logits are not valid.
  const Tensor table =
      with(integers({10, kVocabulary}, -60, 60, kFloat32),
           {{kSpoiled * kVocabulary + 4400, NAN}, {(kSpoiled + 1) * kVocabulary + 2100, INFINITY}});
  std::vector<double> rows(kVocabulary);
  for (size_t token = 0; token < rows.size(); ++token)
    rows[token] = static_cast<double>(token < 10 ? token : token % kSpoiled);
  const Model model(fmt::format(
      R"((int64[batch, sequence] input_ids, float[batch, 1, 1] past_conv) => (logits, present_conv) <{}, {}, {}, {}> {{
      x = Gather(zeros, input_ids)  channels = Transpose<perm = [0, 2, 1]>(x)
      c, present_conv = com.microsoft.CausalConvWithState(channels, taps, "", past_conv)
      nothing = Transpose<perm = [0, 2, 1]>(c)  row = Gather(rows, input_ids)  own = Gather(table, row)  logits = Add(own, nothing) }})",
      weight("table", table), weight("rows", tensor_of({kVocabulary}, rows, kInt64)),
      weight("zeros", normal({kVocabulary, 1}, kFloat32, 0)), weight("taps", normal({1, 1, 2}))));
  const auto request = [](int64_t token, Request options) {
    options.prompt = {token};
    options.max_new_tokens = 3;
    options.seed = token;
    return options;
  };
  const auto is_picked_on_gpu = [&](const std::vector<Request>& requests,
                                    std::optional<Finish> last_finish = Finish::kLength) {
    const Trying trying("");
    EXPECT_EQ(expect_as_on_cpu(model.path(), {}, requests, {}).finishes.back(), last_finish);
    return trying.kernels().contains("top_logits");
  };
  for (const int64_t spoiled : {kSpoiled, kSpoiled + 1})
    EXPECT_TRUE(is_picked_on_gpu({request(1, {}), request(spoiled, {})}, Finish::kInvalidLogits));
  EXPECT_TRUE(is_picked_on_gpu({request(2, {}), request(3, {.temperature = 9, .top_k = 64}),
                                request(4, {.temperature = 0.01, .top_k = 50}),
                                request(5, {.temperature = 2, .top_k = 20, .top_p = 0.7})}));
  for (const Request& options : {Request{.temperature = 9}, Request{.temperature = 9, .top_k = 65},
                                 Request{.logit_bias = {{17, 200}}}})
    EXPECT_FALSE(is_picked_on_gpu({request(2, {}), request(3, options)}));
}

TEST_F(Decoding, TheCacheTakesHalfOfTheFreeMemory) {
  constexpr int64_t kBlockBytes =
      int64_t{2} * 2 * 2 * 16 * 16 * 4;  // Keys and values, of two layers and heads.
  const Plan plan = compile(exported("llama.onnx"), for_gpu({.paged_kv = true}));
  const auto pool_bytes = [&] {
    return Generator(plan, {.max_sequences = 1 << 30}).statistics().blocks * kBlockBytes;
  };
  const int64_t half = pool_bytes();
  const Tensor taken = GpuMemory().allocate(kUint8, {half});
  EXPECT_NEAR(static_cast<double>(pool_bytes()) / static_cast<double>(half), 0.5, 0.05);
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
  const Plan plan = compile(exported("llama.onnx"), for_gpu({.paged_kv = true}));
  const Tensors on_cpu = inputs_with(0);
  const Tensors on_gpu = inputs_with(0);
  EXPECT_TRUE(gives(plan, on_gpu, Session(compile(exported("llama.onnx"), {.paged_kv = true})).run(on_cpu)));
  for (size_t pool = 7; pool < on_cpu.size(); ++pool) EXPECT_TRUE(is_close(on_gpu[pool], on_cpu[pool]));
  EXPECT_TRUE(fails([&] { Session(plan).run(inputs_with(4)); }, ErrorKind::kInvalidArgument,
                    {"slot_mapping holds 4", "from -1 to 3"}));
}

TEST_F(Decoding, TooLargeACacheIsRefused) {
  const Plan plan = compile(exported("llama.onnx"), for_gpu({.paged_kv = true}));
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
