// Operators of your own. They need only tilefuse::runtime.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tilefuse/tensor.h"

namespace tilefuse {

namespace api {
struct Sizes;
}

/// The length of an axis: a number, or a formula over the model's symbols.
class Size {
 public:
  Size(int64_t constant = 0);  // NOLINT(google-explicit-constructor)

  /// Its value, if that is the same in every run.
  std::optional<int64_t> constant() const;

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b);
  friend Size operator*(const Size& a, const Size& b);
  /// Rounds down.
  friend Size operator/(const Size& a, const Size& b);
  friend Size min(const Size& a, const Size& b);
  friend Size max(const Size& a, const Size& b);

 private:
  friend struct api::Sizes;
  explicit Size(std::shared_ptr<const void> formula) : formula_(std::move(formula)) {}

  std::shared_ptr<const void> formula_;
};

struct TensorType {
  ElementType type = ElementType::kFloat32;
  std::vector<Size> shape;
};

using Attribute = std::variant<int64_t, double, std::string, std::vector<int64_t>, std::vector<double>>;
using Attributes = std::map<std::string, Attribute>;

/// One node, as a shape rule sees it.
struct ShapeCall {
  std::span<const TensorType> inputs;
  const Attributes& attributes;
  /// A demand that can never be met refuses the model. One that depends on the run is checked before each.
  std::function<void(const Size& a, const Size& b, std::string_view complaint)> require_equal;
  std::function<void(const Size& a, const Size& b, std::string_view complaint)> require_at_most;
};

/// One node, as a kernel sees it. The tensors are valid only during the call.
struct KernelCall {
  std::span<const Tensor> inputs;  ///< Not to be written to.
  std::span<const Tensor> outputs;
  const Attributes& attributes;
};

/// Its results must follow from its inputs and attributes alone, since a node may be run while compiling,
/// merged with an equal one, or dropped. Any threads may call its functions at the same time. What they throw
/// reaches the caller as an Error that names the node.
struct CustomOperator {
  std::string domain;
  std::string type;
  /// All that a node may have, each with its default. A node with others, or of another kind, is refused.
  Attributes attributes = {};
  /// Checks the inputs, and gives the types of the outputs. It is called again when a plan is loaded.
  std::function<std::vector<TensorType>(const ShapeCall& call)> infer;
  /// The parts of the work, which may run in any order and at the same time. By default there is one.
  /// It may look at the tensors' shapes, but not at their elements.
  std::function<int64_t(const KernelCall& call)> count_tiles = {};
  /// Computes one part. It is not called if all the outputs are empty.
  std::function<void(const KernelCall& call, int64_t tile)> run;
};

/// Registers an operator for the rest of the process. It takes the place of a built-in operator of the same
/// name, but not of another that was registered.
void register_operator(CustomOperator definition);

/// Loads a shared library for good, and runs its TILEFUSE_PLUGIN. Loading it again does nothing.
void load_plugin(const std::filesystem::path& library);

}  // namespace tilefuse

/// Starts the function in which a plugin registers its operators: `TILEFUSE_PLUGIN { ... }`.
/// A plugin serves only the release that it was built with.
#define TILEFUSE_PLUGIN extern "C" [[gnu::visibility("default")]] void tilefuse_plugin_register()
