// The operators of ai.onnx.ml that look values up in a table, and ZipMap.
#include <numeric>

#include "frontend/operators/common/subgraphs.h"
#include "frontend/operators/ml/key_search.h"
#include "frontend/operators/ml/operands.h"
#include "frontend/operators/ml/scores.h"
#include "ir/ops/indexing.h"

namespace tilefuse::frontend {
namespace {

using ir::Value;

// A vector of numbers, or of the ids of strings.
struct List {
  ir::Tensor entries;
  bool is_text = false;

  int64_t size() const { return entries.count(); }
  std::string kind() const { return is_text ? "strings" : std::string(format_as(entries.type)); }
  // For the operators in which the last of equal keys counts.
  List reversed() const {
    ir::Tensor result = ir::Tensor::allocate(entries.type, entries.shape);
    for (int64_t i = 0; i < size(); ++i) result.set({i}, entries.get({size() - 1 - i}));
    return {result, is_text};
  }
};

List integers(NodeView& node, std::string_view name) {
  return {ir::Tensor::of_integers(list_attribute<int64_t>(node, name))};
}

List strings(NodeView& node, std::string_view name) {
  return {ir::Tensor::of_integers(interned_attribute(node, name)), true};
}

List flattened_tensor(NodeView& node, std::string_view name) {
  if (node.has_attribute<StringTensor>(name)) {
    std::vector<int64_t> ids;
    for (const std::string& text : node.attribute<StringTensor>(name).strings)
      ids.push_back(node.intern(text));
    return {ir::Tensor::of_integers(ids), true};
  }
  const ir::Tensor tensor = node.attribute<StoredTensor>(name)();
  return {ir::Tensor::from_bytes(tensor.type, {tensor.count()}, tensor.dense_bytes())};
}

// LabelEncoder's keys or values, from whichever attribute has them.
List typed_list(NodeView& node, const std::string& prefix) {
  if (node.has_attribute(prefix + "_strings")) return strings(node, prefix + "_strings");
  if (node.has_attribute(prefix + "_int64s")) return integers(node, prefix + "_int64s");
  if (!node.has_attribute(prefix + "_floats")) return flattened_tensor(node, prefix + "_tensor");
  const auto floats = list_attribute<float>(node, prefix + "_floats");
  return {tensor_of(ElementType::kFloat32, {std::ssize(floats)}, floats.data())};
}

// There is a default for each kind of value, and only that of the values' own kind can be needed.
ir::Scalar default_for(NodeView& node, const List& values) {
  const std::string text = node.optional_attribute<std::string>("default_string").value_or("_Unused");
  const int64_t integer = node.integer("default_int64", -1);
  const float real = node.real("default_float", -0.0F);
  if (node.has_attribute("default_tensor")) {
    const List given = flattened_tensor(node, "default_tensor");
    if (given.size() != 1 || given.kind() != values.kind())
      fail(ErrorKind::kInvalidModel, "its default_tensor must be one value of {}", values.kind());
    return given.entries.get({0});
  }
  if (values.is_text) return ir::Scalar::integer(node.intern(text));
  return is_float(values.entries.type) ? ir::Scalar::real(real) : ir::Scalar::integer(integer);
}

Value* input_like(NodeView& node, const List& keys) {
  if (keys.is_text) return node.text_input(0);
  Value* x = node.input(0);
  require_numbers(x);
  if (x->element() != keys.entries.type)
    fail(ErrorKind::kInvalidModel, "its keys are {}, but its input is {}", keys.kind(), x->type());
  return x;
}

Results look_up(NodeView& node, const List& keys, const List& values) {
  if (keys.size() != values.size())
    fail(ErrorKind::kInvalidModel, "it has {} keys and {} values", keys.size(), values.size());
  const ir::Tensor table = ir::Tensor::allocate(values.entries.type, {values.size() + 1});
  ir::copy_elements(values.entries, table.narrowed(0, 0, values.size()));
  table.set({values.size()}, default_for(node, values));
  Value* found = node.cast(find_keys(node, input_like(node, keys), keys.entries), ElementType::kInt64);
  Value* result = node.add(ir::Gather{0}, {node.constant(table), found});
  return values.is_text ? Results(Text{result}) : Results(result);
}

// From strings to integers or back, as the input's type decides.
Results translate(NodeView& node, const List& names, const List& numbers) {
  return node.is_text(0) ? look_up(node, names.reversed(), numbers.reversed())
                         : look_up(node, numbers.reversed(), names.reversed());
}

Results category_mapper(NodeView& node) {
  const List names = strings(node, "cats_strings");
  return translate(node, names, integers(node, "cats_int64s"));
}

Results label_encoder(NodeView& node) {
  if (!node.has_attribute("classes_strings")) {
    const List keys = typed_list(node, "keys");
    return look_up(node, keys, typed_list(node, "values"));
  }
  const List names = strings(node, "classes_strings");  // Version 1.
  std::vector<int64_t> numbers(names.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  return translate(node, names, {ir::Tensor::of_integers(numbers)});
}

Results one_hot_encoder(NodeView& node) {
  const List categories = node.is_text(0) ? strings(node, "cats_strings") : integers(node, "cats_int64s");
  const int64_t count = categories.size();
  if (count == 0) fail(ErrorKind::kInvalidModel, "it has no categories of its input's kind");
  Value* x = node.is_text(0) ? node.text_input(0) : node.input(0);
  Value* from_end = find_keys(node, node.cast(x, ElementType::kInt64), categories.reversed().entries);
  if (is_float(x->element())) {  // A cast would make NaN a category.
    Value* absent = node.scalar(static_cast<double>(count), from_end);
    from_end = node.apply(ir::Function::kSelect, {node.apply(ir::Function::kIsNan, {x}), absent, from_end});
  }
  Value* numbers = node.cast(positions(node, count), from_end->element());
  if (!node.flag("zeros", true))  // Gather fails the run for an unknown category.
    from_end = node.add(ir::Gather{0}, {numbers, node.cast(from_end, ElementType::kInt64)});
  Value* sums = node.apply(ir::Function::kAdd, {unsqueeze(node, from_end, x->rank()), numbers});
  return node.cast(with(node, ir::Function::kEqual, sums, static_cast<double>(count - 1)),
                   ElementType::kFloat32);
}

Results zip_map(NodeView& node) { return ClassLabels(node, "classlabels_int64s").zip(feature_rows(node)); }

Results refuse_map_input(NodeView& /*node*/) {
  fail(ErrorKind::kUnsupported, "it takes a map, which only an output can be");
}

}  // namespace

OperatorTable ml_encoder_operators() {
  return {
      {"ai.onnx.ml.CastMap", refuse_map_input},        {"ai.onnx.ml.CategoryMapper", category_mapper},
      {"ai.onnx.ml.DictVectorizer", refuse_map_input}, {"ai.onnx.ml.LabelEncoder", label_encoder},
      {"ai.onnx.ml.OneHotEncoder", one_hot_encoder},   {"ai.onnx.ml.ZipMap", zip_map},
  };
}

}  // namespace tilefuse::frontend
