#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tilefuse/model_info.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

namespace api {
struct Launch;
}

/// Sizes for the named axes of a model's inputs.
using Dims = std::map<std::string, int64_t>;

/// A tensor that a step reads or writes.
struct OperandReport {
  enum class Place { kInput, kWeight, kArena, kOutput };

  TensorInfo tensor;  ///< It has a name if it lies in an input or an output.
  Place place{};
  size_t position = 0;             ///< Which input, weight, slot of the arena or output.
  std::optional<size_t> producer;  ///< The step that writes it.
};

/// One step of a plan. The texts are for people to read, and may change between releases.
struct StepReport {
  std::string op;
  std::string attributes;
  std::vector<std::string> nodes;  ///< Every ONNX node whose work the step does.
  std::vector<OperandReport> inputs;
  std::vector<OperandReport> outputs;
  bool is_tuned = false;  ///< If not, it runs on one thread, by its op's plain definition.
  int64_t weight_bytes = 0;
  std::optional<int64_t> output_bytes;
  std::string tile;
  bool is_collective = false;    ///< Whether all ranks take part in it.
  std::optional<size_t> parent;  ///< The If or Loop in whose body it is. A body's steps follow that step.
  size_t body = 0;               ///< Which of the parent's bodies: 1 is an If's else.
  std::string device;            ///< What runs it: the plan's target, or "cpu" if that does not take it.
  bool is_inlinable =
      false;  ///< Whether the next step may compute its result, tile by tile, where the sizes favour that.
  std::optional<int64_t> multiply_adds;  ///< Of a matmul, a convolution or attention, by its definition.
  bool multiplies_integers = false;
  std::optional<int64_t> input_bytes;  ///< Weights included.
};

/// The optional byte counts and the tiles are known only when every symbol has a size, and never after a step
/// that decides sizes during the run.
struct PlanReport {
  std::vector<StepReport> steps;  ///< Of one rank.
  int64_t weight_bytes = 0;       ///< Of all ranks, with what they share counted once.
  /// For one rank's intermediate values; not inputs, outputs or scratch.
  std::optional<int64_t> arena_bytes;
  std::vector<int64_t> rank_weight_bytes;  ///< What each rank reads.
};

struct LoadOptions {
  /// Reads and checks all the weights at once, and not when a session first needs them.
  bool verify_weights = false;
};

/// A compiled model. It is immutable and cheap to copy, and any number of threads may share it.
class Plan {
 public:
  struct Impl;
  /// Not for callers: a plan comes from `compile` or `load`.
  explicit Plan(std::shared_ptr<const Impl> impl);

  /// Reads and checks a plan's metadata. The first session copies the weights into memory and checks them, so
  /// damaged weights never run. The file may be replaced or deleted at any time. Overwriting it in place does
  /// not affect weights that have been read, and makes reading the others an error.
  static Plan load(const std::filesystem::path& path, const LoadOptions& options = {});
  /// Whether the file starts as a plan does.
  static bool is_plan_file(const std::filesystem::path& path);
  /// The file appears whole or not at all. It replaces only a file that is empty, is a plan or is named
  /// *.plan, and never one of the `sources`.
  void save(const std::filesystem::path& path) const;

  /// Its metadata, and what the tensors below stand for.
  const ModelInfo& model() const;
  const std::vector<TensorInfo>& inputs() const;
  const std::vector<TensorInfo>& outputs() const;
  /// The files that it was compiled from: the model's, and those of its external data. A loaded plan has
  /// none.
  const std::vector<std::filesystem::path>& sources() const;
  /// "cpu" or "cuda".
  const std::string& target() const;
  /// The ranks that a tensor-parallel plan needs. It is 1 for any other, which any number of ranks can run.
  int ranks() const;
  PlanReport report(const Dims& dims = {}, int rank = 0) const;

 private:
  friend struct api::Launch;

  std::shared_ptr<const Impl> impl_;
};

}  // namespace tilefuse
