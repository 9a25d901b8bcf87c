// Models that multiply quantized matrices, with the numbers that those stand for.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <utility>

#include "tests/codes.h"
#include "tests/testing.h"

namespace tilefuse::test {

using Numbers = std::vector<double>;

inline std::vector<CodeType> all_code_types() {
  std::vector<CodeType> types(kIntegerProductTypes.begin(), kIntegerProductTypes.end());
  std::ranges::copy_if(kFloat8Types, std::back_inserter(types),
                       [](CodeType codes) { return codes.type != ElementType::kFloat8E8m0; });
  return types;
}

// A matrix of codes, kept both as a model holds it and as the numbers that it stands for.
struct CodeMatrix {
  CodeMatrix(CodeType codes, const Shape& shape, const std::function<int(int64_t)>& code_at)
      : type(codes.type), tensor(type == ElementType::kHifloat8 ? ElementType::kUint8 : type, shape) {
    std::ranges::fill(tensor.bytes(), std::byte{0});
    for (int64_t i = 0; i < shape[0] * shape[1]; ++i) {
      const int code = code_at(i);
      tensor.elements<uint8_t>()[i * codes.bits / 8] |= code << (i * codes.bits % 8);
      values.push_back(value_of_code(type, code));
    }
  }

  static CodeMatrix random(CodeType codes, const Shape& shape) {
    return {codes, shape, [&](int64_t) {
              for (;;) {
                const int code = random_below(codes.count());
                if (std::abs(value_of_code(codes.type, code)) < 300) return code;
              }
            }};
  }

  ElementType type;
  Tensor tensor;
  Numbers values;
};

// A quantized matrix, as [rows, columns] or stored transposed.
struct Operand {
  CodeMatrix codes;
  Shape block;
  Tensor scale;
  std::optional<CodeMatrix> zero_point;
  bool is_constant = true;
  bool is_transposed = false;

  static Operand random(CodeType codes, Shape shape, Shape block, bool has_zero_point = false,
                        bool is_transposed = false) {
    if (is_transposed) {
      std::ranges::reverse(shape);
      std::ranges::reverse(block);
    }
    Shape blocks;
    for (const size_t axis : {0, 1})
      blocks.push_back(block[axis] == 0 ? 1 : (shape[axis] + block[axis] - 1) / block[axis]);
    Operand operand{.codes = CodeMatrix::random(codes, shape),
                    .block = block,
                    .scale = normal(blocks),
                    .is_transposed = is_transposed};
    if (has_zero_point && is_integer(codes.type)) operand.zero_point = CodeMatrix::random(codes, blocks);
    return operand;
  }

  Tensor values() const {
    const Shape& shape = codes.tensor.shape();
    const Numbers scales = values_of(scale);
    Numbers all(codes.values.size());
    for (int64_t i = 0; i < std::ssize(all); ++i) {
      const int64_t row = i / shape[1], column = i % shape[1];
      const int64_t at =
          (block[0] == 0 ? 0 : row / block[0]) * scale.shape()[1] + (block[1] == 0 ? 0 : column / block[1]);
      all[is_transposed ? column * shape[0] + row : i] =
          (codes.values[i] - (zero_point ? zero_point->values[at] : 0)) * scales[at];
    }
    return tensor_of(is_transposed ? Shape{shape[1], shape[0]} : shape, all, ElementType::kFloat64);
  }
};

// y = a · b, in a type of float, where a is an input unless it is given.
class Product {
 public:
  Product(const std::optional<Operand>& a, const Operand& b, ElementType type = ElementType::kFloat32)
      : type_(type) {
    a ? define("a", *a) : static_cast<void>(inputs_.emplace_back(onnx_type(type) + "[m, k] a"));
    define("b", b);
  }

  Model model() const {
    return Model(fmt::format("({}) => (y) {} {{ {} y = MatMul(a, b) }}", fmt::join(inputs_, ", "),
                             weights_.empty() ? "" : fmt::format("<{}>", fmt::join(weights_, ", ")), nodes_),
                 25);
  }
  Tensors feed(Tensors floats = {}) const {
    floats.insert(floats.end(), feed_.begin(), feed_.end());
    return floats;
  }

 private:
  void define(const std::string& name, const Operand& operand) {
    Strings parts;
    const auto add = [&](const Tensor& tensor) {
      const std::string& part = parts.emplace_back(fmt::format("{}{}", name, parts.size()));
      if (operand.is_constant) return weights_.push_back(weight(part, tensor));
      inputs_.push_back(fmt::format("{}{} {}", onnx_type(tensor.type()), tensor.shape(), part));
      feed_.push_back(tensor);
    };
    add(operand.codes.tensor);
    add(operand.scale);
    if (operand.zero_point) add(operand.zero_point->tensor);
    nodes_ += fmt::format(
        R"({0}_stored = ai.tilefuse.Dequantize<block = {1}, format = "{2}", to = {5}>({3}) {0} = {4}({0}_stored) )",
        name, operand.block, operand.codes.type == ElementType::kHifloat8 ? "hifloat8" : "",
        fmt::join(parts, ", "), operand.is_transposed ? "Transpose" : "Identity", std::to_underlying(type_));
  }

  ElementType type_;
  Strings inputs_;
  Strings weights_;
  std::string nodes_;
  Tensors feed_;
};

}  // namespace tilefuse::test
