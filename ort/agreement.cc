// The operators on which tilefuse and ONNX Runtime agree, as tests/differential/hosted.py checks. One that is
// not listed here stays with the host, so a new importer changes nothing for the plugin.
#include "ort/agreement.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <ranges>
#include <span>
#include <string>

namespace tilefuse::ort {
namespace {

using Reason = std::optional<std::string_view>;
using Condition = Reason (*)(Ort::ConstNode);

// Null if it is omitted.
Ort::ConstValueInfo input_of(Ort::ConstNode node, size_t position) {
  const std::vector<Ort::ConstValueInfo> inputs = node.GetInputs();
  return position < inputs.size() ? inputs[position] : Ort::ConstValueInfo(nullptr);
}

// Null if it is absent.
Ort::ConstOpAttr find_attribute(Ort::ConstNode node, const std::string& name) {
  Ort::ConstOpAttr attribute;
  return node.GetAttributeByName(name, attribute).IsOK() ? attribute : Ort::ConstOpAttr();
}

template <class T>
T attribute_of(Ort::ConstNode node, const std::string& name, T value) {
  if (const Ort::ConstOpAttr given = find_attribute(node, name)) Ort::ThrowOnError(given.GetValue(value));
  return value;
}

// The elements of a constant input, which are none if it is omitted. Nothing if only a run can tell them.
std::optional<std::vector<double>> numbers_in(Ort::ConstNode node, size_t position) {
  const Ort::ConstValueInfo input = input_of(node, position);
  if (!input) return std::vector<double>();
  if (!input.IsConstantInitializer()) return std::nullopt;
  Ort::ConstValue content;
  Ort::ThrowOnError(input.GetInitializer(content));
  const auto elements = [&]<class T>(T) {
    const std::span all(content.GetTensorData<T>(), content.GetTensorTypeAndShapeInfo().GetElementCount());
    return std::vector<double>(all.begin(), all.end());
  };
  switch (type_of(input)) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return elements(float());
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: return elements(int32_t());
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: return elements(int64_t());
    default: return std::nullopt;
  }
}

// Whether an input is a constant, of which each element passes `test`.
bool always(Ort::ConstNode node, size_t position, const auto& test) {
  const std::optional<std::vector<double>> numbers = numbers_in(node, position);
  return numbers && std::ranges::all_of(*numbers, test);
}

Reason unless(bool agrees, std::string_view reason) { return agrees ? Reason() : reason; }

Reason any_node(Ort::ConstNode /*node*/) { return std::nullopt; }

Reason of_floats(Ort::ConstNode node) {
  return unless(holds_floats(input_of(node, 0)), "the host rounds or saturates integers in its own way");
}

Reason cast(Ort::ConstNode node) {
  const Ort::ConstValueInfo source = input_of(node, 0);
  const Ort::ConstValueInfo result = node.GetOutputs().front();
  // The types after bfloat16 are the small floats and integers.
  const bool is_of_integers = !holds_floats(source) && std::max(type_of(source), type_of(result)) <
                                                           ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16;
  return unless(
      is_of_integers || holds_floats(result) || type_of(result) == ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL,
      "the host treats a value that is out of range in its own way");
}

Reason range(Ort::ConstNode node) {
  return unless(
      !holds_floats(input_of(node, 0)) || always(node, 2, [](double delta) { return std::abs(delta) == 1; }),
      "the host's rounding errors decide its length");
}

Reason reduction(Ort::ConstNode node) {
  return unless(numbers_in(node, 1).has_value(),
                "the host lets axes repeat, so its rank may change from run to run");
}

Reason arithmetic_reduction(Ort::ConstNode node) {
  return reduction(node).or_else([&] { return of_floats(node); });
}

Reason quantize(Ort::ConstNode node) {
  const ONNXTensorElementDataType codes = type_of(node.GetOutputs().front());
  return unless(codes == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 || codes == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
                "the host gives NaN the lowest code, and tilefuse the code 0");
}

Reason dropout(Ort::ConstNode node) {
  constexpr size_t kTrainingMode = 2;
  return unless(!input_of(node, kTrainingMode), "in training, the host's draws are not tilefuse's");
}

Reason blockwise_product(Ort::ConstNode node) {
  enum Input : size_t { kZeroPoints = 3, kGroups = 4 };
  return unless(!input_of(node, kZeroPoints) || !input_of(node, kGroups),
                "with g_idx, the host may ignore the zero points");
}

Reason attention(Ort::ConstNode node) {
  const std::vector<Ort::ConstValueInfo> outputs = node.GetOutputs();
  return unless(outputs.size() < 4 || !outputs[3], "the host shows a hidden score as the lowest float");
}

Reason pool(Ort::ConstNode node) {
  std::vector<int64_t> dilations;
  if (const Ort::ConstOpAttr given = find_attribute(node, "dilations"))
    Ort::ThrowOnError(given.GetValueArray(dilations));
  return unless(!attribute_of<std::string>(node, "auto_pad", "").starts_with("SAME") ||
                    std::ranges::all_of(dilations, [](int64_t dilation) { return dilation == 1; }),
                "the host pads as if there were no dilation");
}

Reason slice(Ort::ConstNode node) {
  enum Input : size_t { kEnds = 2, kSteps = 4 };
  return unless(always(node, kSteps, [](double step) { return step > 0; }) ||
                    always(node, kEnds, [](double end) { return end < INT32_MAX; }),
                "going backwards, the host takes the largest integer for the start of the axis");
}

Reason squeeze(Ort::ConstNode node) {
  const std::optional<std::vector<double>> axes = numbers_in(node, 1);
  return unless((axes && !axes->empty()) || find_attribute(node, "axes"),
                "its rank may change from run to run");
}

Reason resize(Ort::ConstNode node) {
  const size_t scales = node.GetSinceVersion() < 11 ? 1 : 2;
  const bool has_sizes = !numbers_in(node, 3).value_or(std::vector{1.0}).empty();
  const auto alignment = attribute_of<std::string>(node, "coordinate_transformation_mode", "");
  if (alignment == "tf_crop_and_resize" || attribute_of<int64_t>(node, "antialias", 0) != 0 ||
      attribute_of<std::string>(node, "keep_aspect_ratio_policy", "stretch") != "stretch")
    return "the host treats the edges in its own way";
  if (attribute_of<std::string>(node, "mode", "nearest") == "nearest") {
    return unless(!has_sizes && alignment != "align_corners" &&
                      always(node, scales, [](double scale) { return scale == std::floor(scale); }),
                  "the host's rounding errors decide which element is nearest");
  }
  if (!always(node, scales, [](double scale) { return scale <= 1 || scale >= 2; }))
    return "the host copies an input whose size the scales leave as it is";
  return of_floats(node);
}

// Several operators, with spaces between their names, and what a node of theirs must meet.
constexpr auto kConditions = std::to_array<std::pair<std::string_view, Condition>>({
    {"Abs Acos Acosh Add And Asin Asinh Atan Atanh BatchNormalization BitwiseAnd BitwiseNot BitwiseOr "
     "BitwiseXor Ceil Celu Clip Concat ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumSum "
     "DepthToSpace DequantizeLinear Div DynamicQuantizeLinear Elu Equal Exp Expand EyeLike Flatten "
     "Floor Gather GatherElements GatherND Gelu GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual "
     "GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LRN "
     "LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul MatMulInteger Max Mean Min Mish "
     "Mod Mul Neg NonZero Not Or PRelu Pad RMSNormalization Reciprocal Relu Reshape RotaryEmbedding Round "
     "ScatterElements ScatterND Selu Shape Sigmoid Sign SimplifiedLayerNormalization Sin Sinh Size Softmax "
     "Softplus Softsign SpaceToDepth Split Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Tile Transpose "
     "Trilu Unsqueeze Where Xor com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.FusedMatMul "
     "com.microsoft.GatherBlockQuantized com.microsoft.Gelu "
     "com.microsoft.QuickGelu com.microsoft.RotaryEmbedding com.microsoft.SkipLayerNormalization "
     "com.microsoft.SkipSimplifiedLayerNormalization",
     any_node},
    {"Attention", attention},
    {"AveragePool LpPool MaxPool", pool},
    {"Cast", cast},
    {"Dropout", dropout},
    {"Einsum Erf Gemm Pow Shrink", of_floats},
    {"QuantizeLinear", quantize},
    {"Range", range},
    {"ReduceL1 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare",
     arithmetic_reduction},
    {"ReduceMax ReduceMin", reduction},
    {"Resize Upsample", resize},
    {"Slice", slice},
    {"Squeeze", squeeze},
    {"com.microsoft.MatMulNBits", blockwise_product},
});

std::map<std::string_view, Condition> conditions_by_operator() {
  std::map<std::string_view, Condition> all;
  for (const auto& [names, condition] : kConditions) {
    for (const auto name : std::views::split(names, ' ')) all[std::string_view(name)] = condition;
  }
  return all;
}

// Some of the host's kernels take any number but 0 for true, and others only 1.
bool has_odd_flag(Ort::ConstNode node) {
  constexpr std::string_view kFlags =
      "allowzero ceil_mode count_include_pad detect_negative detect_positive exclude_outside exclusive fmod "
      "input_forget interleaved is_causal keepdims linear_before_reset noop_with_empty_axes reverse saturate "
      "spatial storage_order training_mode upper";
  return std::ranges::any_of(std::views::split(kFlags, ' '), [&](const auto name) {
    const auto value = attribute_of<int64_t>(node, std::string(name.begin(), name.end()), 0);
    return value != 0 && value != 1;
  });
}

}  // namespace

std::set<size_t> extremes_with_hidden_nan(std::span<const Ort::ConstNode> nodes) {
  std::set<size_t> extremes;
  std::set<std::string> hidden;  // The values whose NaN may go unseen.
  for (const Ort::ConstNode& node : std::views::reverse(nodes)) {
    const auto hides = [&](Ort::ConstValueInfo output) {
      return !holds_floats(output) || hidden.contains(output.GetName());
    };
    const bool is_hiding = std::ranges::any_of(present(node.GetOutputs()), hides);
    if (is_one_of(node, {"Shape", "Size"}) || !(is_hiding || is_one_of(node, {"Shrink", "ThresholdedRelu"})))
      continue;
    for (const Ort::ConstValueInfo& input : present(node.GetInputs())) hidden.insert(input.GetName());
    if (is_one_of(node, {"ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool"}) &&
        holds_floats(input_of(node, 0)))
      extremes.insert(node.GetId());
  }
  return extremes;
}

Reason disagreement_on(Ort::ConstNode node) {
  static const std::map<std::string_view, Condition> known = conditions_by_operator();
  const std::string domain = node.GetDomain();
  const auto found = known.find((domain.empty() ? "" : domain + ".") + node.GetOperatorType());
  if (found == known.end()) return "tilefuse is not known to give the host's answer";
  return has_odd_flag(node) ? "a flag is neither 0 nor 1" : found->second(node);
}

}  // namespace tilefuse::ort
