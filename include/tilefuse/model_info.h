// What a model says of itself. A plan keeps it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tilefuse/decoder_info.h"
#include "tilefuse/element_type.h"
#include "tilefuse/quantization.h"

namespace tilefuse {

/// A declared axis: a size, a name, or neither.
using Dim = std::variant<std::monostate, int64_t, std::string>;

/// The columns of a sequence's index. An item's row has the position of its first element in the data, its
/// rank, its sizes, and then zeros.
inline constexpr int64_t kSequenceIndexWidth = 14;

/// An input or output of a model. A plan takes and gives only tensors, so each value has one or more of the
/// plan's, in order:
///
///     a tensor       NAME
///     maps           NAME, with a row for each map and a column for each key
///     a sequence     NAME.data, a vector with all the elements, and NAME.index, with a row for each item
///     an optional    NAME.is_present, and its content as a sequence. A tensor is a sequence of one item
struct ValueInfo {
  enum class Kind { kTensor, kSequence, kMaps };

  std::string name;
  Kind kind = Kind::kTensor;
  bool is_optional = false;
  ElementType type = ElementType::kFloat32;
  /// Whether the elements are strings. Each is then an int64 position in ModelInfo::strings. A string that is
  /// not there may have any number from kFirstUnknownString on, as long as equal strings have equal numbers.
  bool is_text = false;
  /// Of the tensor, or of each item. It is missing if not even the rank is known.
  std::optional<std::vector<Dim>> shape = std::nullopt;
  std::vector<int64_t> keys = {};  ///< Of the maps.
  bool has_text_keys = false;
};

inline constexpr int64_t kFirstUnknownString = int64_t{1} << 30;

struct ModelInfo {
  std::string producer_name;
  std::string graph_name;
  std::string domain;
  std::string description;
  std::string graph_description;
  std::optional<int64_t> version;
  std::map<std::string, std::string> metadata;  ///< ONNX's `metadata_props`.

  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  /// The initializers that are also listed as inputs, and were compiled in as constants.
  std::vector<ValueInfo> overridable;
  std::vector<std::string> strings;

  Quantization quantization;  ///< It has no layers unless compiling quantized some.

  std::optional<DecoderInfo> decoder = std::nullopt;  ///< If it was compiled for generation.
  /// The files that a decoder needs for text, such as tokenizer.json, by name.
  std::map<std::string, std::string> files = {};
};

}  // namespace tilefuse
