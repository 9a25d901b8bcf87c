#include "tests/testing.h"

namespace tilefuse::test {
namespace {

using enum ElementType;

constexpr int64_t kExperts = 5;
constexpr int64_t kDepth = 96;
constexpr int64_t kColumns = 83;

// Most tokens want the first expert, and one is never wanted, so that there are groups of every size.
Tensor choices_for(int64_t tokens) {
  std::vector<double> choices;
  for (int64_t token = 0; token < tokens; ++token)
    choices.insert(choices.end(), {0.0, token == 3 ? -1.0 : token % 30 == 1 ? 2.0 : 1.0});
  return tensor_of({tokens, 2}, choices, kInt64);
}

Model mixture(const Tensor& stored, const std::string& decoding) {
  return Model(fmt::format("(float[n,1,1,{}] x, int64[n,2] choices) => (y) <{}, {}, {}> {{ w = {} picked = "
                           "Gather(w, choices) product = MatMul(x, picked) "
                           "own = Gather(bias, choices) sum = Add(product, own) y = Relu(sum) }}",
                           kDepth, weight("stored", stored), weight("bias", normal({kExperts, 1, kColumns})),
                           weight("scale", normal({kExperts, kDepth / 32, kColumns})), decoding),
               21);
}

class Experts : public OnEachInstructionSet {};

TEST_P(Experts, AreOneStepWhoseRowsDoNotDependOnTheirGroups) {
  const Shape shape{kExperts, kDepth, kColumns};
  const std::string blocks = "DequantizeLinear<axis=1, block_size=32>(stored, scale)";
  const std::array cases{std::pair(normal(shape), std::string("Identity(stored)")),
                         std::pair(normal(shape, kBfloat16), std::string("Cast<to=1>(stored)")),
                         std::pair(normal(shape, kInt8, 30), blocks)};
  for (const auto& [stored, decoding] : cases) {
    const Model model = mixture(stored, decoding);
    EXPECT_EQ(model.steps(), (Strings{"Gather", "MatMul"}));
    for (const ElementType activations : {kFloat32, kInt8, kBfloat16}) {
      Compiled compiled(model, simd(), {.activations = activations});
      const Tensor x = normal({200, 1, 1, kDepth});
      const Tensor all = compiled.run({x, choices_for(200)});
      EXPECT_TRUE(is_close(all, model.reference({x, choices_for(200)})[0],
                           activations != kFloat32 && activations == stored.type() ? 5e-2 : 1e-5));
      for (const int64_t tokens : {1, 2, 4, 7, 13}) {
        const Tensor first = Tensor::borrow(kFloat32, {tokens, 1, 1, kDepth}, x.bytes().data());
        EXPECT_TRUE(bytes_of(all).starts_with(bytes_of(compiled.run({first, choices_for(tokens)}))))
            << tokens;
      }
    }
  }
}

TEST_P(Experts, RefuseAChoiceOutOfRange) {
  const Model model(
      fmt::format("(float[1,1,4] x, int64[1] choices) => (y) <{}> {{ picked = Gather(w, choices) y = "
                  "MatMul(x, picked) }}",
                  weight("w", normal({3, 4, 5}))));
  EXPECT_TRUE(fails([&] { Compiled(model, simd()).run({normal({1, 1, 4}), tensor_of({1}, {3}, kInt64)}); },
                    ErrorKind::kInvalidArgument, {"3"}));
}

TILEFUSE_ON_EACH_INSTRUCTION_SET(Experts);

}  // namespace
}  // namespace tilefuse::test
