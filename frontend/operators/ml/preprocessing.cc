// The operators of ai.onnx.ml that select, scale or repair features.
#include <cmath>

#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/ml/operands.h"
#include "frontend/operators/registry.h"
#include "ir/ops/indexing.h"
#include "ir/ops/reductions.h"
#include "ir/ops/views.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;
using enum ir::Function;

// A list with one entry for all features or one for each, ready to broadcast against x.
Value* for_each_feature(NodeView& node, Value* x, Value* list, std::string_view name) {
  const ir::Size length = list->shape()[0];
  if (length == 0) fail(ErrorKind::kInvalidModel, "its {} is empty", name);
  if (length == 1) return node.reshape(list, {});
  if (x->rank() != 1 && x->rank() != 2)
    fail(ErrorKind::kUnsupported, "with a {} for each feature, its input cannot be {}", name, x->type());
  node.require_equal(x->shape().back(), length, fmt::format("its {} does not match the features", name));
  return list;
}

Results scaler(NodeView& node) {
  require_numbers(node.input(0));
  const bool is_double = node.input(0)->element() == ElementType::kFloat64;
  Value* x = is_double ? node.input(0) : node.cast(node.input(0), ElementType::kFloat32);
  for (const auto& [name, function] : {std::pair{"offset", kSub}, std::pair{"scale", kMul}}) {
    Value* list = node.cast(vector_of(node, node.attribute<std::vector<float>>(name)), x->element());
    x = node.apply(function, {x, for_each_feature(node, x, list, name)});
  }
  return node.cast(x, ElementType::kFloat32);
}

Results normalizer(NodeView& node) {
  enum Norm { kLargest, kL1, kL2 };
  Value* x = feature_rows(node);
  const auto reduce = [&](ir::Reduction reduction, Value* terms) {
    return node.add(ir::Reduce{reduction, {1}}, {terms});
  };
  Value* norm = nullptr;
  switch (choice<Norm>(node, "norm", "MAX", {{"MAX", kLargest}, {"L1", kL1}, {"L2", kL2}})) {
    case kLargest:  // Of the values, not of their magnitudes.
      norm = reduce(ir::Reduction::kMax,
                    node.apply(kSelect, {node.apply(kIsNan, {x}), node.scalar(-INFINITY, x), x}));
      break;
    case kL1:
      if (node.input(0) == x && x->producer_as<ir::Softmax>())
        return x;  // As skl2onnx writes for classifiers.
      norm = reduce(ir::Reduction::kSum, node.apply(kAbs, {x}));
      break;
    case kL2: norm = node.apply(kSqrt, {reduce(ir::Reduction::kSum, node.apply(kMul, {x, x}))}); break;
  }
  Value* divisor = node.apply(kSelect, {with(node, kEqual, norm, 0), node.scalar(1, x), norm});
  return node.reshape(node.apply(kDiv, {x, divisor}), node.input(0)->shape());
}

Results binarizer(NodeView& node) {
  Value* x = node.input(0);
  require_numbers(x);
  Value* real = x->element() == ElementType::kFloat32 ? x : node.cast(x, ElementType::kFloat64);
  return node.cast(node.apply(kLess, {node.scalar(node.real("threshold", 0), real), real}), x->element());
}

Results imputer(NodeView& node) {
  Value* x = node.input(0);
  require_numbers(x);
  const float missing_real = node.real("replaced_value_float", 0);
  const int64_t missing_integer = node.integer("replaced_value_int64", 0);
  const bool is_real = is_float(x->element());
  const std::string_view name = is_real ? "imputed_value_floats" : "imputed_value_int64s";
  Value* imputed = is_real ? vector_of(node, node.attribute<std::vector<float>>(name))
                           : vector_of(node, node.attribute<std::vector<int64_t>>(name));
  Value* is_missing =
      !is_real ? node.apply(kEqual, {node.cast(x, ElementType::kInt64),
                                     node.reshape(vector_of(node, std::array{missing_integer}), {})})
      : std::isnan(missing_real) ? node.apply(kIsNan, {x})
                                 : with(node, kEqual, x, missing_real);
  return node.apply(kSelect,
                    {is_missing, for_each_feature(node, x, node.cast(imputed, x->element()), name), x});
}

// A vector counts as one row, and stays a matrix.
Value* extract_features(NodeView& node, Value* x) {
  const int64_t axis = resolve_axis(-1, x->rank());
  Value* indices = require_integers(node, node.input(1), "indices");
  indices = checked_lengths(node, node.reshape(indices, {indices->type().count()}), x->shape()[axis] - 1);
  Value* features = node.add(ir::Gather{axis}, {x, indices});
  return x->rank() == 1 ? unsqueeze(node, features, 0) : features;
}

Results array_feature_extractor(NodeView& node) {
  if (node.is_text(0)) return Text{extract_features(node, node.text_input(0))};
  return extract_features(node, node.input(0));
}

// Each input is cut, or padded with zeros, to its stated width.
Results feature_vectorizer(NodeView& node) {
  ir::Values parts = node.inputs();
  const auto widths = list_attribute<int64_t>(node, "inputdimensions", parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    Value* x = parts[i];
    require_numbers(x);
    if (x->rank() == 0 || widths[i] < 0)
      fail(ErrorKind::kInvalidModel, "{} cannot be {} features wide", x->type(), widths[i]);
    if (x->rank() == 1) x = unsqueeze(node, x, 0);
    x = node.reshape(node.cast(x, ElementType::kFloat32),
                     {x->shape()[0], ir::product(std::span(x->shape()).subspan(1))});
    const ir::Size kept = min(x->shape()[1], widths[i]);
    x = node.add(ir::Slice{1, 0, kept}, {x});
    Value* zeros = node.add(ir::Broadcast{{x->shape()[0], widths[i] - kept}}, {node.scalar(0, x)});
    parts[i] = kept == widths[i] ? x : node.add(ir::Concat{1}, {x, zeros});
  }
  return node.add(ir::Concat{1}, parts);
}

}  // namespace

OperatorTable ml_preprocessing_operators() {
  return {
      {"ai.onnx.ml.ArrayFeatureExtractor", array_feature_extractor},
      {"ai.onnx.ml.Binarizer", binarizer},
      {"ai.onnx.ml.FeatureVectorizer", feature_vectorizer},
      {"ai.onnx.ml.Imputer", imputer},
      {"ai.onnx.ml.Normalizer", normalizer},
      {"ai.onnx.ml.Scaler", scaler},
  };
}

}  // namespace tilefuse::frontend
