// A release may come to prefer another layout for a weight. Plans that hold any accepted one must still open,
// and give the same bits.
#include "backend/cpu/device.h"
#include "backend/cpu/microkernels/panels.h"
#include "tests/quantized_products.h"

namespace tilefuse::test {
namespace {

using enum ElementType;

// Stands for a release that prefers one layout wherever it is accepted.
class DevicePreferring final : public cpu::Device {
 public:
  explicit DevicePreferring(std::string_view layout) : layout_(layout) {}

  std::string_view preferred_layout(const ir::Op& op, std::span<const ir::Type> inputs,
                                    size_t operand) const override {
    return accepts_layout(op, inputs, operand, layout_) ? layout_ : runtime::kRowMajor;
  }

 private:
  std::string_view layout_;
};

// Gives the number of layouts that its plans held.
int expect_same_bits(const Model& model, std::span<const Tensors> feeds, bool int8_activations = false) {
  const Folder folder;
  Session usual(model.compile(
      {.quantize = {.activations = int8_activations ? Activations::kInt8 : Activations::kFloat}}));
  int held = 0;
  for (const std::string_view layout : {runtime::kRowMajor, cpu::kPanelLayout, cpu::kQuadLayout}) {
    Compiled(model, DevicePreferring(layout), {.activations = int8_activations ? kInt8 : kFloat32})
        .save(folder / "model.plan");
    held += read_file(folder / "model.plan").contains(layout);
    Session session(Plan::load(folder / "model.plan"));
    for (const Tensors& feed : feeds)
      EXPECT_EQ(bytes_of(session.run(feed)[0]), bytes_of(usual.run(feed)[0])) << layout;
  }
  return held;
}

TEST(Layouts, OfAMatMulsWeight) {
  const std::array feeds{Tensors{normal({1, 96})}, Tensors{normal({3, 96})}, Tensors{normal({29, 96})}};
  for (const CodeType codes : all_code_types()) {
    SCOPED_TRACE(name_of(codes.type));
    const Model model = Product({}, Operand::random(codes, {96, 37}, {32, 1}, codes.type == kUint4)).model();
    const bool has_quads = ir::has_integer_products(codes.type);
    EXPECT_EQ(expect_same_bits(model, feeds), has_quads ? 3 : 2);
    if (has_quads) expect_same_bits(model, feeds, /*int8_activations=*/true);
  }
}

TEST(Layouts, OfAConvolutionsWeight) {
  const Model model("(float[1, 5, 9] x, float[21] s) => (y) <" + weight("w", normal({21, 5, 3}, kInt8, 30)) +
                    "> { v = DequantizeLinear<axis = 0>(w, s)  y = Conv(x, v) }");
  EXPECT_EQ(expect_same_bits(model, std::array{Tensors{normal({1, 5, 9}), normal({21})}}), 2);
}

TEST(Layouts, OfAnEmbedding) {
  const Model model("(int64[3] i) => (y) <" + weight("w", normal({21, 40}, kInt8, 30)) + ", " +
                    weight("s", normal({21})) +
                    "> { v = DequantizeLinear<axis = 0>(w, s)  y = Gather(v, i) }");
  EXPECT_EQ(expect_same_bits(model, std::array{Tensors{tensor_of({3}, {20, 0, 7}, kInt64)}}), 3);
}

}  // namespace
}  // namespace tilefuse::test
