#include <cfloat>
#include <ranges>

#include "tests/cuda/gpu.h"
#include "tests/quantized_products.h"

namespace tilefuse::test {
namespace {

using enum ElementType;
using MatMul = OnGpu;
using Large = OnGpu;

constexpr std::array kFloats{kFloat32, kFloat16, kBfloat16};

// One of each warp tile, with the warps along the rows, the columns and k.
std::array<CompileOptions, 7> tiles() {
  return {{{.tile_rows = 8, .tile_columns = 16},
           {.tile_rows = 16, .tile_columns = 64, .tile_depth = 32},
           {.tile_rows = 32, .tile_columns = 16, .split_k = 8},
           {.tile_rows = 32, .tile_columns = 128, .tile_depth = 64},
           {.tile_rows = 64, .tile_columns = 32, .split_k = 8},
           {.tile_rows = 64, .tile_columns = 128, .split_k = 2},
           {.tile_rows = 128, .tile_columns = 128}}};
}

Model layer(ElementType type, int64_t depth, int64_t columns, const std::string& epilogue) {
  return Model(fmt::format("({0}[m, {1}] x, {0}[m, {2}] r) => (y) <{3}, {4}> {{ p = MatMul(x, w) {5} }}",
                           onnx_type(type), depth, columns,
                           weight("w", normal({depth, columns}, type, 1 / std::sqrt(depth))),
                           weight("b", normal({columns}, type)), epilogue),
               20);
}

TEST_F(MatMul, EveryTileOfEveryFloatWithRaggedEdges) {
  for (const ElementType type : kFloats) {
    for (const auto [rows, depth, columns] :
         {std::array<int64_t, 3>{1, 1, 1}, {5, 288, 40}, {70, 101, 147}}) {
      const Model model = layer(type, depth, columns, "s = Add(p, b) y = LeakyRelu(s)");
      const Tensors inputs{normal({rows, depth}, type), normal({rows, columns}, type)};
      ASSERT_TRUE(agrees_on_gpu(model, inputs, tolerance_for(type))) << name_of(type) << " " << rows;
      for (const CompileOptions& tile : tiles())
        ASSERT_TRUE(agrees_on_gpu(model, inputs, tolerance_for(type), tile))
            << name_of(type) << " " << rows << " " << tile.tile_rows;
    }
  }
}

TEST_F(MatMul, AFewRowsOfFloat32) {
  const Trying trying("dots");
  for (const int64_t depth : {4, 512, 1060}) {
    const Model model = layer(kFloat32, depth, 75, "s = Add(p, b) t = LeakyRelu(s) y = Add(t, r)");
    for (const int64_t rows : {1, 2, 3, 4}) {
      Tensors inputs{normal({rows, depth}), normal({rows, 75})};
      if (rows == 3) inputs[0] = with(inputs[0], {{depth - 1, INFINITY}, {depth, NAN}});
      ASSERT_TRUE(agrees_on_gpu(model, inputs)) << depth << " " << rows;
    }
  }
  EXPECT_EQ(trying.kernels(), Kernels{"dots"});
}

TEST_F(MatMul, EachKindOfEpilogueOnEachKernel) {
  for (const std::string epilogue :
       {"y = Identity(p)", "y = Add(p, b)", "s = Add(b, p) y = Add(r, s)", "y = Add(p, r)",
        "s = Add(p, b) y = Relu(s)", "s = Add(p, b) y = Gelu(s)",
        "g = Sigmoid(p) s = Mul(g, p) y = Mul(s, r)", "s = Sin(p) y = Add(s, r)",
        "c = Less(p, r) n = Neg(p) y = Where(c, n, p)", "y = Transpose(p)",
        "axes = Constant<value_ints = [1]>() u = Unsqueeze(r, axes) y = Add(p, u)"}) {
    for (const ElementType type : {kFloat32, kFloat16}) {
      const Model model = layer(type, 64, 24, epilogue);
      for (const int64_t rows : {3, 40})
        ASSERT_TRUE(
            agrees_on_gpu(model, {normal({rows, 64}, type), normal({rows, 24}, type)}, tolerance_for(type)))
            << epilogue << " " << rows;
      // A weight that is an input goes to cuBLASLt.
      for (const int64_t columns : {24, 7}) {
        const Model library(
            fmt::format("({0}[m, k] x, {0}[m, n] r, {0}[k, n] w, {0}[n] b) => (y) {{ p = MatMul(x, w) {1} }}",
                        onnx_type(type), epilogue),
            20);
        const Tensors inputs{normal({40, 64}, type), normal({40, columns}, type),
                             normal({64, columns}, type, 0.125), normal({columns}, type)};
        ASSERT_TRUE(agrees_on_gpu(library, inputs, tolerance_for(type))) << epilogue << " " << columns;
      }
    }
  }
}

TEST_F(MatMul, OperandsOfAnyBatchAndStrides) {
  const std::vector<std::tuple<Shape, Shape, std::string>> cases{
      {{3, 5, 7}, {3, 7, 4}, "y = MatMul(a, b)"},
      {{2, 1, 5, 7}, {3, 7, 4}, "y = MatMul(a, b)"},
      {{2, 5, 7}, {7, 4}, "y = MatMul(a, b)"},
      {{5, 7}, {2, 7, 4}, "y = MatMul(a, b)"},
      {{7}, {7}, "y = MatMul(a, b)"},
      {{7, 5}, {4, 7}, "y = Gemm<transA = 1, transB = 1, alpha = 0.5>(a, b)"},
      {{5, 2, 7}, {7, 4}, "t = Transpose<perm = [1, 0, 2]>(a) y = MatMul(t, b)"},
      {{5, 7, 2},
       {4, 2, 7},
       "t = Transpose<perm = [2, 0, 1]>(a) u = Transpose<perm = [1, 2, 0]>(b) y = MatMul(t, u)"},
      {{5, 0}, {0, 4}, "y = MatMul(a, b)"},
      {{0, 7}, {7, 4}, "y = MatMul(a, b)"}};
  for (const ElementType type : {kFloat32, kFloat16, kFloat64, kInt32, kInt64}) {
    for (const auto& [a, b, nodes] : cases) {
      if (!is_float(type) && nodes.contains("Gemm")) continue;
      const Model model(fmt::format("({0}{1} a, {0}{2} b) => (y) {{ {3} }}", onnx_type(type), a, b, nodes));
      ASSERT_TRUE(agrees_on_gpu(model, {normal(a, type, 3), normal(b, type, 3)}, tolerance_for(type)))
          << name_of(type) << " " << nodes;
    }
  }
}

TEST_F(MatMul, EveryCodeOfEveryFormatIsDecodedExactly) {
  for (const CodeType codes : all_code_types()) {
    for (const ElementType type : kFloats) {
      // Each column holds one code, in a place of its own, so that a NaN spoils no other.
      const auto code_at = [&](int64_t i) {
        return i / 256 == i % 256 % 32 ? static_cast<int>(i % 256) % codes.count() : 0;
      };
      const Operand b{{codes, {32, 256}, code_at}, {0, 0}, tensor_of({1, 1}, {1})};
      Numbers expected;
      for (int column = 0; column < 256; ++column)
        expected.push_back(value_of_code(codes.type, column % codes.count()));
      const Plan plan = Product(std::nullopt, b, type).model().compile(for_gpu());
      ASSERT_TRUE(
          gives(plan, {tensor_of({1, 32}, Numbers(32, 1), type)}, {tensor_of({1, 256}, expected, type)}, 0))
          << name_of(codes.type) << " " << name_of(type);
    }
  }
}

TEST_F(MatMul, EveryFormatWithEveryKindOfBlock) {
  for (int turn = 0; const CodeType codes : all_code_types()) {
    for (const Shape& block : {Shape{32, 1}, {16, 1}, {64, 8}, {0, 1}, {0, 0}, {24, 1}}) {
      const ElementType type = kFloats[++turn % 3];
      Operand b = Operand::random(codes, {168, 37}, block, turn % 2 == 0, turn % 5 == 0);
      b.is_constant = turn % 4 != 0;
      b.scale = normal(b.scale.shape(), kFloats[turn / 3 % 3], 0.01);
      const Product product(std::nullopt, b, type);
      for (const int64_t rows : {1, 67}) {
        ASSERT_TRUE(agrees_on_gpu(product.model(), product.feed({normal({rows, 168}, type)}),
                                  2 * tolerance_for(type), rows == 1 ? CompileOptions() : tiles()[turn % 7]))
            << fmt::format("{} in {} as {}, {} rows", name_of(codes.type), block, name_of(type), rows);
      }
    }
  }
}

// Times the identity, they must be just as DequantizeLinear gives them.
TEST_F(MatMul, ManyRowsGetEachWeightOfEveryFormat) {
  const Trying trying("library");
  constexpr int64_t kDepth = 1064;
  constexpr int64_t kColumns = 37;
  Numbers identity(kDepth * kDepth);
  for (int64_t i = 0; i < kDepth; ++i) identity[i * kDepth + i] = 1;
  for (int turn = 0; const CodeType codes : all_code_types()) {
    for (const Shape& block : {Shape{32, 1}, {16, 1}}) {
      if (block[0] == 16 && bits_of(codes.type) > 4) continue;
      const ElementType type = ++turn % 2 == 0 ? kFloat16 : kBfloat16;
      Operand b = Operand::random(codes, {kDepth, kColumns}, block, turn % 3 == 0, turn % 5 == 0);
      b.scale = normal(b.scale.shape(), kFloats[turn / 2 % 3], 0.01);
      const Product product(std::nullopt, b, type);
      ASSERT_TRUE(
          agrees_on_gpu(product.model(), product.feed({tensor_of({kDepth, kDepth}, identity, type)}), 0))
          << fmt::format("{} in {} as {}", name_of(codes.type), block, name_of(type));
    }
  }
  EXPECT_EQ(trying.kernels(), Kernels{"cublaslt"});
}

TEST_F(MatMul, OnlyATrialUnpacksWeightsOrTakesDots) {
  const Model halves = layer(kFloat16, 32, 16, "y = Add(p, b)");
  const Model floats = layer(kFloat32, 32, 16, "y = Add(p, b)");
  const Trying trying("");
  Session(halves.compile(for_gpu({.quantize = {"int8"}})))
      .run(Tensors{normal({300, 32}, kFloat16), normal({300, 16}, kFloat16)});
  Session(floats.compile(for_gpu())).run(Tensors{normal({1, 32}), normal({1, 16})});
  EXPECT_EQ(trying.kernels(), Kernels{"tiled"});
}

TEST_F(MatMul, AnUnknownTrialIsRefused) {
  const Plan plan = layer(kFloat32, 4, 4, "y = Add(p, b)").compile(for_gpu());
  const Trying trying("dots,fast");
  EXPECT_TRUE(fails([&] { const Session session(plan); }, ErrorKind::kInvalidArgument,
                    {"TILEFUSE_CUDA_TRY", "'fast'"}));
}

TEST_F(MatMul, BlocksShareKOnTrial) {
  const Model model = layer(kFloat32, 1100, 21, "s = Add(p, b) t = LeakyRelu(s) y = Add(t, r)");
  const Tensors inputs{with(normal({3, 1100}), {{5, INFINITY}, {2199, NAN}}), normal({3, 21})};
  std::string log;
  for (int turn = 0; const std::string format : {"", "int8", "nvfp4"}) {
    const CompileOptions options{.quantize = {.format = format, .rounding = Rounding::kNearest}};
    const Plan plan = model.compile(for_gpu(options));
    const Tensors expected = Session(model.compile(options)).run(inputs);
    for (int tiling = turn++; tiling < 60; tiling += 9) {
      const Trying trying(fmt::format("split_k,tiling={}", tiling));
      ASSERT_TRUE(gives(plan, inputs, expected)) << trying.log();
      log += trying.log();
    }
  }
  for (const int splits : {2, 4}) EXPECT_TRUE(log.contains(fmt::format(R"("splits": {})", splits)));
}

TEST_F(MatMul, Fp8InBlocksOf128OnTrial) {
  constexpr CodeType kCodes{kFloat8E4m3fn, 8};
  for (const bool is_transposed : {false, true}) {
    Operand a = Operand::random(kCodes, {12, 384}, {1, 128}, false, is_transposed);
    Operand b = Operand::random(kCodes, {384, 256}, {128, 128}, false, is_transposed);
    a.is_constant = false;
    b.is_constant = is_transposed;
    const Product product(a, b, kBfloat16);
    const Trying trying("fp8");
    ASSERT_TRUE(agrees_on_gpu(product.model(), product.feed(), 2 * tolerance_for(kBfloat16)));
    if (trying.kernels() == Kernels{"tiled"}) GTEST_SKIP() << "the GPU is no Hopper";
    EXPECT_EQ(trying.kernels(), Kernels{"cublaslt_fp8"});
  }
}

// Each of a token's three choices multiplies its `rows` rows by one of five matrices.
Model experts(ElementType type, int64_t depth, const std::string& epilogue = "y = Identity(p)") {
  return Model(
      fmt::format(
          "({0}[t, 1, rows, {1}] x, int64[t, 3] choices, {0}[t, 3, 1, 21] r) => (y) <{2}> {{ picked = "
          "Gather(w, choices) p = MatMul(x, picked) {3} }}",
          onnx_type(type), depth, weight("w", normal({5, depth, 21}, type, 1 / std::sqrt(depth))), epilogue),
      20);
}

Tensors tokens_for_experts(ElementType type, int64_t depth, int64_t tokens, int64_t rows = 1) {
  return {normal({tokens, 1, rows, depth}, type), integers({tokens, 3}, -2, 1),
          normal({tokens, 3, 1, 21}, type)};
}

TEST_F(MatMul, ExpertsOfEveryFloatOnEveryTile) {
  for (size_t turn = 0; turn < tiles().size(); ++turn) {
    const ElementType type = kFloats[turn % kFloats.size()];
    const Model model =
        experts(type, 70, turn % 2 == 0 ? "g = Sigmoid(p) y = Mul(g, r)" : "s = Sin(p) y = Add(s, r)");
    ASSERT_TRUE(model.steps(true).front().contains("indexed"));
    EXPECT_TRUE(agrees_on_gpu(model, tokens_for_experts(type, 70, 1), tolerance_for(type))) << turn;
    EXPECT_TRUE(agrees_on_gpu(model, tokens_for_experts(type, 70, 23, 2), tolerance_for(type), tiles()[turn]))
        << turn;
  }
}

TEST_F(MatMul, QuantizedExpertsMatchTheCpu) {
  const Model model = experts(kFloat32, 288, "y = Add(p, r)");
  Tensors inputs = tokens_for_experts(kFloat32, 288, 3);
  inputs[0] = with(inputs[0], {{300, INFINITY}});
  const auto check = [&](const std::string& format, int64_t block_size = 0, const std::string& trials = "") {
    const CompileOptions options{
        .quantize = {.format = format, .block_size = block_size, .rounding = Rounding::kNearest}};
    const Trying trying(trials);
    EXPECT_TRUE(gives(model.compile(for_gpu(options)), inputs, Session(model.compile(options)).run(inputs)))
        << format;
    EXPECT_EQ(trying.kernels(), Kernels{"tiled"}) << format;
  };
  for (const std::string& format : weight_formats()) check(format);
  check("int4", 0, "split_k,tiling=7");
  check("int8", 24);
}

TEST_F(MatMul, MoreMatricesThanABlockCanCount) {
  const Model model(fmt::format(
      "(float[t, 1, 2] x, int64[t] i) => (y) <{}> {{ picked = Gather(w, i) y = MatMul(x, picked) }}",
      weight("w", normal({8200, 2, 2}))));
  const Trying trying("");
  EXPECT_TRUE(agrees_on_gpu(model, {normal({9, 1, 2}), integers({9}, -8200, 8199)}));
  EXPECT_EQ(trying.kernels(), Kernels{"plain_product"});
}

TEST_F(MatMul, AnExpertThatIsMissingIsAnError) {
  Session session(experts(kFloat32, 8).compile(for_gpu()));
  Tensors inputs = tokens_for_experts(kFloat32, 8, 2);
  inputs[1] = with(inputs[1], {{4, 5}});
  EXPECT_TRUE(fails([&] { session.run(inputs); }, ErrorKind::kInvalidArgument, {"index 5", "size 5"}));
}

TEST_F(MatMul, BothOperandsQuantized) {
  for (const CodeType codes : all_code_types()) {
    for (const bool has_mx_scales : {false, true}) {
      Operand a = Operand::random(codes, {20, 96}, {1, 32}, !has_mx_scales);
      Operand b = Operand::random(codes, {96, 24}, {32, 1});
      a.is_constant = b.is_constant = false;
      for (Operand* operand : {&a, &b}) {
        if (has_mx_scales) operand->scale = integers(operand->scale.shape(), 1, 9, kFloat8E8m0);
      }
      const Product product(a, b);
      ASSERT_TRUE(agrees_on_gpu(product.model(), product.feed())) << name_of(codes.type);
    }
  }
}

TEST_F(MatMul, EachFormatOfTheQuantizerMatchesTheCpu) {
  const Model model = layer(kFloat32, 160, 48, "y = Add(p, b)");
  const Tensors inputs{normal({9, 160}), normal({9, 48})};
  for (const std::string& format : weight_formats()) {
    const CompileOptions options{.quantize = {format}};
    const Tensors expected = Session(model.compile(options)).run(inputs);
    ASSERT_TRUE(gives(model.compile(for_gpu(options)), inputs, expected)) << format;
  }
}

TEST_F(MatMul, RotatedWeightsGetRotatedActivations) {
  const Model model = layer(kFloat32, 80, 48, "y = Identity(p)");
  const Tensors inputs{normal({9, 80}), normal({9, 48})};
  for (const int64_t block_size : {32, 16}) {
    const CompileOptions options{.quantize = {"int8", block_size, Activations::kInt8}};
    ASSERT_TRUE(model.steps(true, options).front().contains("rotated"));
    EXPECT_TRUE(agrees_on_gpu(model, inputs, 0.03, options));
  }
}

TEST_F(MatMul, IntegerProductsAreExactBeyondFloat32) {
  const int64_t depth = 3000;
  for (const ElementType type : {kUint8, kInt8}) {
    const int low = type == kInt8 ? -128 : 200;
    const Model model(
        fmt::format("(uint8[m, {}] a, uint8 z) => (y, scaled) <{}, {}> {{ y = MatMulInteger(a, b, z, zb) u = "
                    "MatMulInteger(a, b) scaled = Cast<to = 1>(u) }}",
                    depth, weight("b", integers({depth, 20}, low, low + 55, type)),
                    weight("zb", integers({20}, 0, 9, type))));
    ASSERT_TRUE(
        agrees_on_gpu(model, {integers({11, depth}, 200, 255, kUint8), tensor_of({}, {3}, kUint8)}, 0));
  }
}

TEST_F(MatMul, InfinityAndNanPassAsInSeparateSteps) {
  const Tensor x = with(normal({40, 64}), {{3, INFINITY}, {64 + 9, NAN}, {128, INFINITY}, {129, -INFINITY}});
  const std::string dense = weight("w", with(normal({64, 24}), {{3 * 24, 0}, {5 * 24 + 7, 1}}));
  for (const std::string activation : {"LeakyRelu", "Relu", "Identity"}) {
    const Model model(
        fmt::format("(float[m, 64] x) => (y) <{}> {{ p = MatMul(x, w) y = {}(p) }}", dense, activation));
    for (const CompileOptions& options :
         {CompileOptions(), tiles()[0], {.quantize = {"int4"}}, {.quantize = {"fp8"}}})
      ASSERT_TRUE(
          gives(model.compile(for_gpu(options)), {x}, Session(model.compile(options)).run(Tensors{x})))
          << activation;
  }
}

TEST_F(MatMul, Float32KeepsAllItsBitsAndItsRange) {
  const Numbers values{1 + 0x1p-23, 2 - 0x1p-23, FLT_MAX, -FLT_MAX, 0x1.234566p-100, 0x1.FFFFFEp60};
  const Tensor column = tensor_of({6, 1}, values);
  const Model by_one(fmt::format("(float[m, 1] x) => (y) <{}> {{ y = MatMul(x, w) }}",
                                 weight("w", tensor_of({1, 2}, {1, 0.5}))));
  EXPECT_TRUE(bytes_of(Session(by_one.compile(for_gpu())).run(Tensors{column})[0]) ==
              bytes_of(by_one.reference({column})[0]));
  const Model of_one(fmt::format("(float[m, 1] x) => (y) <{}> {{ y = MatMul(x, w) }}",
                                 weight("w", tensor_of({1, 6}, values))));
  const Tensors one{tensor_of({1, 1}, {1})};
  EXPECT_EQ(values_of(Session(of_one.compile(for_gpu())).run(one)[0]), values_of(column));
}

double error_of(const Tensor& actual, const Tensor& expected) {
  double error = 0;
  double norm = 0;
  for (const auto [x, y] : std::views::zip(values_of(actual), values_of(expected))) {
    error += (x - y) * (x - y);
    norm += y * y;
  }
  return std::sqrt(error / norm);
}

// Terms of one sign show any bias in the tensor cores' sums.
TEST_F(Large, Float32IsTrueUnlessTf32IsAsked) {
  const int64_t depth = 8192;
  const auto positive = [](const Shape& shape) {
    Numbers values = values_of(normal(shape));
    for (double& value : values) value = std::abs(value);
    return tensor_of(shape, values);
  };
  for (const bool has_one_sign : {false, true}) {
    const Tensor x = has_one_sign ? positive({64, depth}) : normal({64, depth});
    const Tensor w = has_one_sign ? positive({depth, 64}) : normal({depth, 64});
    const Model own(fmt::format("(float[m, k] x) => (y) <{}> {{ y = MatMul(x, w) }}", weight("w", w)));
    const Model library("(float[m, k] x, float[k, n] w) => (y) { y = MatMul(x, w) }");
    const Tensor exact = own.reference({x})[0];
    const double own_error = error_of(Session(own.compile(for_gpu(tiles()[6]))).run(Tensors{x})[0], exact);
    const double library_error = error_of(Session(library.compile(for_gpu())).run(Tensors{x, w})[0], exact);
    const double tf32_error =
        error_of(Session(own.compile(for_gpu({.tf32 = true}))).run(Tensors{x})[0], exact);
    fmt::println("Relative errors: {:.2e} on the tensor cores, {:.2e} by cuBLASLt, {:.2e} in TF32", own_error,
                 library_error, tf32_error);
    EXPECT_LT(own_error, 1e-6);
    EXPECT_LT(library_error, 2e-6);
    EXPECT_GT(tf32_error, 3e-6);
    EXPECT_LT(tf32_error, 1e-3);
  }
}

TEST_F(Large, ExpertsWithManyTilesEachMatchTheCpu) {
  const Model model = experts(kFloat16, 608, "y = Add(p, r)");
  const Tensors inputs = tokens_for_experts(kFloat16, 608, 900);
  for (const std::string format : {"", "int8"}) {
    const CompileOptions options{.quantize = {format}};
    EXPECT_TRUE(gives(model.compile(for_gpu(options)), inputs, Session(model.compile(options)).run(inputs),
                      2 * tolerance_for(kFloat16)))
        << format;
  }
}

TEST_F(Large, GridsOfManyBlocksMatchTheCpu) {
  for (const ElementType type : kFloats) {
    const Model model = layer(type, 608, 1100, "s = Add(p, b) t = LeakyRelu(s) y = Add(t, r)");
    for (const std::string format : {"", "int4", "mxfp4", "nvfp4", "int8", "fp8", "hifloat8"}) {
      const CompileOptions options{.quantize = {format}};
      Session cpu(model.compile(options));
      const Plan plan = model.compile(for_gpu(options));
      for (const int64_t rows : {1, 3, 13, 130, 2300}) {
        const Tensors inputs{normal({rows, 608}, type), normal({rows, 1100}, type)};
        ASSERT_TRUE(gives(plan, inputs, cpu.run(inputs), 2 * tolerance_for(type)))
            << name_of(type) << " " << format << " " << rows;
      }
    }
  }
}

}  // namespace
}  // namespace tilefuse::test
