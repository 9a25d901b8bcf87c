// The API that needs ONNX. Link tilefuse::compiler for it; the other headers need only tilefuse::runtime.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tilefuse/communicator.h"
#include "tilefuse/plan.h"
#include "tilefuse/tensor.h"

namespace tilefuse {

/// How a model is read.
struct ModelOptions {
  /// Sizes to fix. Every other named or unknown axis stays symbolic.
  Dims dims;
  /// Initializers that are also listed as inputs are constants, unless they are named here.
  std::set<std::string> keep_inputs;
  /// Where the model's external data lies, if not beside its file.
  std::filesystem::path data_folder = {};
  /// Files of external data that are in memory, by their locations. A Reference keeps these tensors.
  std::map<std::string, Tensor> data_files = {};
  /// Shapes for inputs, in place of those that they declare or lack. For a sequence, it is that of each item.
  std::map<std::string, std::vector<Dim>> shapes = {};
  /// Values of symbols in the runs to come. Unlike `dims` they fix no size: they only settle the ranks that
  /// depend on one.
  Dims hints = {};
  /// As `dims`, but a name that the model lacks is passed over.
  Dims optional_dims = {};
  /// Values for initializers, in place of the model's own. A name that it lacks is passed over.
  std::map<std::string, Tensor> initializers = {};
};

/// A fusion that was made, or one that nearly applied. The texts may change between releases.
struct Remark {
  std::string fusion;
  std::vector<std::string> nodes;
  std::string obstacle;  ///< Why it was not made; empty if it was.
};

/// How a matmul with narrow weights treats its float operand.
enum class Activations {
  kAsModelAsks,  ///< Floats, but where a node asks for int8, as MatMulNBits can.
  kFloat,
  /// Against integers or FP4: rounded to int8, with a scale for each row and each block of at most 32 along
  /// K.
  kInt8,
  kBfloat16,  ///< Against bfloat16: rounded to that.
};

/// How a weight's codes are chosen.
enum class Rounding {
  kByFormat,    ///< Calibrated for formats of at most 6 bits, and wherever samples are given.
  kNearest,     ///< Quick, but far less accurate at few bits.
  kCalibrated,  ///< So that the layers' outputs change least. It runs the float model, which takes minutes.
};

/// Inputs for one run of a model, by name. A model of text needs only its tokens.
using Sample = std::map<std::string, Tensor>;

/// The ways to lower precision. By default none is taken.
struct QuantizeOptions {
  /// The format for the matmuls' float weights: one of weight_formats(), or empty to leave them.
  /// "auto" takes for each layer the integer format that serves `size` or `bits` best.
  std::string format;
  /// The values along K that share a scale; for "fp8" and "hifloat8", along N too. 0 is the format's own.
  int64_t block_size = 0;
  Activations activations = Activations::kAsModelAsks;
  /// Nodes that keep their weights and activations as the model has them. Each is a shell pattern, for a
  /// whole name or for parts of one between slashes, and must match some node.
  std::vector<std::string> exclude;

  std::function<void(const QuantizedLayer&)> on_layer;

  Rounding rounding = Rounding::kByFormat;
  /// Typical inputs. Without any, a decoder samples its own text.
  std::vector<Sample> calibration = {};
  /// For "auto", one of these: the most bytes of the saved plan, or the most bits a weight, scales included.
  int64_t size = 0;
  double bits = 0;
};

/// "int8", "int6", "int5", "int4", "int3", "mxfp4", "nvfp4", "mxfp8", "fp8", "hifloat8" and "bf16". Later
/// releases may add more.
std::vector<std::string> weight_formats();

/// A matmul, an attention or a table that tensor parallelism left whole on every rank.
struct ReplicatedLayer {
  std::vector<std::string> nodes;
  int64_t weight_bytes = 0;
  std::string reason;  ///< The text may change between releases.
};

/// One run of a pass of the compiler. Most passes run several times. The names may change between releases.
struct PassReport {
  std::string_view stage;  ///< "import", "canonicalize", "quantize", "fuse", "shard" or "schedule".
  std::string_view pass;   ///< Each stage ends with one of its own name, which verifies the graph.
  double seconds = 0;
  /// The graph as the pass left it, as text. It may be called only during the callback.
  std::function<std::string()> graph;
};

struct CompileOptions {
  ModelOptions model;
  bool fuse = true;
  QuantizeOptions quantize;

  /// Rewrites a decoder's past and present into pools of blocks, for a Generator. A decoder that cannot be
  /// paged is compiled as it is, and its ModelInfo says why.
  bool paged_kv = false;
  /// Of that pool: float32, float16 or int8. By default it is float16 only if the model's own cache is.
  std::optional<ElementType> kv_type;
  /// The tile of every matmul, rounded to what the kernel can do. 0 leaves a size to the device.
  /// Tiles never change a result.
  int64_t tile_rows = 0;
  int64_t tile_columns = 0;
  int64_t tile_depth = 0;
  /// Sums K in this many parts, which changes the rounding. 0 leaves it to the scheduler.
  int64_t split_k = 0;

  /// Shards the model over this many ranks, up to 256. It must have no collectives of its own.
  int tensor_parallel = 1;
  /// The chunks in which a matmul's result is all-reduced, up to 256. 0 leaves it to the run. They never
  /// change a result.
  int64_t comm_turns = 0;

  std::function<void(const Remark&)> on_remark;
  std::function<void(const ReplicatedLayer&)> on_replicated;
  /// Called with what the compiler is doing, and how far it is with that, from 0 to 1.
  std::function<void(std::string_view stage, double fraction)> on_progress;
  /// Called with each rank's optimized graph as text, for debugging. The text may change between releases.
  std::function<void(std::string_view graph)> on_graph;

  /// "cpu" or "cuda". Compiling needs no GPU, and the tensors of a run are in the host's memory for either.
  std::string target = "cpu";
  /// Lets a GPU round the float32 operands of dense matmuls to TensorFloat-32's 11 significant bits.
  bool tf32 = false;

  std::function<void(const PassReport&)> on_pass;

  /// Lets 3 x 3 convolutions go by Winograd's algorithm, which is faster and has a few times the rounding
  /// error.
  bool winograd = true;

  /// With `paged_kv`, the ONNX file of a decoder's encoder. By default it is the `encoder_model.onnx` that
  /// Optimum writes beside the decoder.
  std::filesystem::path encoder = {};
  /// With `paged_kv`, where the tokenizer, the chat template and the settings for generation lie, which the
  /// plan keeps. By default they are looked for beside the model.
  std::filesystem::path tokenizer_folder = {};
};

/// An option that set_option takes. The command's flag is its name, with dashes for underscores.
struct OptionInfo {
  enum class Kind {
    kOffByDefault,  ///< Its value is "0", "1", "false" or "true".
    kOnByDefault,   ///< The same. The command's flag starts with "--no-", and `help` describes that.
    kValue,
    kList,  ///< Each value is added to those before.
  };

  std::string_view name;
  Kind kind;
  std::string_view form;  ///< Of its value, such as "NAME=N".
  std::string_view help;
  bool is_in_plugin = false;  ///< Whether the plugin for ONNX Runtime takes it too.
};

/// Every such option, by name.
std::vector<OptionInfo> compile_options();

/// Sets an option from text, as in set_option(options, "dim", "batch=1").
void set_option(CompileOptions& options, std::string_view name, std::string_view value);

/// The newest version of ONNX's own operators that this release reads.
int newest_opset();

/// Compiles an ONNX file: binary, or in ONNX's text syntax if it is named *.onnxtxt or *.onnxtext, in any
/// case.
Plan compile(const std::filesystem::path& model, const CompileOptions& options = {});
/// Compiles what a binary ONNX file holds. The bytes are not needed afterwards.
Plan compile(std::span<const std::byte> model, const CompileOptions& options = {});

struct Comparison {
  SampleSource source = SampleSource::kNone;
  Divergence divergence;
};

/// Runs a plan, paged or not, beside the ONNX file that it was compiled from. Without samples, a model of
/// text makes its own, and any other is refused.
Comparison compare(const std::filesystem::path& model, const Plan& plan, std::span<const Sample> samples = {},
                   const ModelOptions& options = {});

/// A model as it was imported, with no pass applied, run by each op's plain definition. It is slow,
/// and is there to check plans against.
class Reference {
 public:
  /// With a `seed`, its runs draw what those of a Session with that seed do. Copies share one series of
  /// draws.
  explicit Reference(const std::filesystem::path& model, const ModelOptions& options = {},
                     std::optional<uint64_t> seed = std::nullopt);
  explicit Reference(std::span<const std::byte> model, const ModelOptions& options = {},
                     std::optional<uint64_t> seed = std::nullopt);

  const ModelInfo& model() const;
  const std::vector<TensorInfo>& inputs() const;
  const std::vector<TensorInfo>& outputs() const;
  /// The files that it was read from. It does not need them any more.
  const std::vector<std::filesystem::path>& sources() const;
  std::vector<Tensor> run(std::span<const Tensor> inputs) const;
  /// As one rank of several, for a model with all-reduces.
  std::vector<Tensor> run(std::span<const Tensor> inputs, const Communicator& communicator) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

/// ONNX's `.pb` tensor files. A file is written whole or not at all.
Tensor read_onnx_tensor(const std::filesystem::path& path);
void write_onnx_tensor(const std::filesystem::path& path, const std::string& name, const Tensor& tensor);
/// The tensors in a `.pb` file of such a value: one, a sequence's items, or nothing for an empty optional.
/// Strings become what `number_of` gives for them.
std::optional<std::vector<Tensor>> read_onnx_value(const std::filesystem::path& path, const ValueInfo& value,
                                                   const std::function<int64_t(std::string_view)>& number_of);

}  // namespace tilefuse
