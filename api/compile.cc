#include "tilefuse/compile.h"

#include "api/bridge.h"
#include "api/compiling.h"
#include "api/quantizing.h"
#include "backend/schedule/scheduler.h"
#include "frontend/importer.h"
#include "frontend/onnx/tensor_proto.h"
#include "frontend/onnx/value_proto.h"
#include "ir/graph/printer.h"
#include "ir/model_info.h"
#include "passes/stages.h"
#include "support/error.h"
#include "support/mapped_files.h"
#include "support/text.h"

namespace tilefuse {
namespace {

int64_t in_range(std::string_view what, int64_t value, int64_t limit) {
  if (value < 0 || value > limit)
    fail(ErrorKind::kInvalidArgument, "{} is {}, but must be from 0 to {}", what, value, limit);
  return value;
}

std::optional<ElementType> cache_type_of(const CompileOptions& options) {
  const std::optional<ElementType> type = options.kv_type;
  if (type && !options.paged_kv)
    fail(ErrorKind::kInvalidArgument, "a type for the cache needs a paged cache");
  if (type && type != ElementType::kFloat32 && type != ElementType::kFloat16)
    fail(ErrorKind::kInvalidArgument, "the cache can be float32 or float16, but not {}", *type);
  return type;
}

runtime::Tuning tuning_of(const CompileOptions& options) {
  const auto tile = [&](int64_t size) {
    return in_range("a tile's size", size, runtime::Tuning::kMaxTileSize);
  };
  return {in_range("the number of parts of K", options.split_k, runtime::Tuning::kMaxSplits),
          tile(options.tile_rows),
          tile(options.tile_columns),
          tile(options.tile_depth),
          in_range("the number of turns", options.comm_turns, runtime::Tuning::kMaxTurns),
          options.tf32,
          options.winograd};
}

passes::PassManager::Observer observer_of(const CompileOptions& options) {
  if (!options.on_pass) return {};
  return [&](const passes::PassRun& run) {
    options.on_pass({run.stage, run.pass, run.seconds, [&] { return ir::print(run.graph); }});
  };
}

// Paging gives a decoder other inputs and outputs.
ModelInfo info_of(const runtime::Shards& shards, const ModelInfo& imported, const CompileOptions& options) {
  return options.paged_kv ? ir::with_ports(imported, shards.front().signature) : imported;
}

runtime::Shards compile_shards(frontend::ModelSource model, const CompileOptions& options,
                               const FileOpener& open, frontend::ImportState& state, ir::Remarks& remarks) {
  const auto progress = [&](std::string_view stage, double fraction) {
    if (options.on_progress) options.on_progress(stage, fraction);
  };
  const schedule::Options scheduling{
      tuning_of(options), [&](int64_t done, int64_t total) {
        progress("packing weights", total > 0 ? static_cast<double>(done) / static_cast<double>(total) : 1);
      }};
  const runtime::Device& device = api::find_device(options.target);
  api::check_ranks(options.tensor_parallel);
  passes::Options optimizing{options.fuse,
                             {.excluded = options.quantize.exclude},
                             options.tensor_parallel,
                             options.paged_kv,
                             cache_type_of(options),
                             device.sums_scaled_codes_exactly()};
  if (options.quantize.activations != Activations::kAsModelAsks)
    optimizing.precision.int8_activations = options.quantize.activations == Activations::kInt8;

  std::optional<calibration::Options> quantizing = api::calibration_options_of(options);
  if (quantizing) {
    quantizing->plan_bytes = [&, rest = optimizing](ir::Graph graph, const Quantization& quantization) {
      ir::Remarks unread;
      passes::PassManager manager(unread);
      const runtime::Shards shards = schedule::make_plans(
          passes::optimize(std::move(graph), rest, manager).shards, device, {scheduling.tuning}, unread);
      ModelInfo info = info_of(shards, state.model, options);
      info.quantization = quantization;
      return runtime::file_bytes_of(shards, info);
    };
    optimizing.precision.quantize_weights = [&](ir::Graph& graph) {
      state.model.quantization =
          calibration::quantize(graph, *quantizing, {api::find_device("cpu"), progress});
      if (options.quantize.on_layer)
        std::ranges::for_each(state.model.quantization.layers, options.quantize.on_layer);
    };
  }
  progress("reading the model", 0);
  const std::string name = model.name;
  passes::PassManager manager(remarks, observer_of(options));
  ir::Graph graph;
  manager.whole_stage("import", graph,
                      [&] { graph = api::read_graph(std::move(model), options.model, open, state); });

  runtime::Shards plans;
  with_context(name, [&] {
    progress("optimizing", 0);
    auto [shards, replicas] = passes::optimize(std::move(graph), optimizing, manager);
    for (const ir::Graph& shard : shards) {
      if (options.on_graph) options.on_graph(ir::print(shard));
    }
    for (const auto& [nodes, weight_bytes, reason] : replicas) {
      if (options.on_replicated) options.on_replicated({nodes.names(), weight_bytes, reason});
    }
    manager.whole_stage("schedule", {}, [&] {
      plans = schedule::make_plans(std::move(shards), device, scheduling, remarks);
    });
  });
  return plans;
}

// The model's files are mapped, since one that is being quantized need not fit in memory.
Plan compile_mapped(frontend::ModelSource model, const CompileOptions& options, MappedFiles& files) {
  frontend::ImportState state;
  return api::compile_source(std::move(model), options, state, {files.opener(), [&] {
                                                                  files.check_unchanged();
                                                                  return files.paths();
                                                                }});
}

}  // namespace

Plan api::compile_source(frontend::ModelSource model, const CompileOptions& options,
                         frontend::ImportState& state, const ModelFiles& files) {
  ir::Remarks remarks;
  const auto report_remarks = [&] {
    if (!options.on_remark) return;
    for (const ir::Remark& remark : remarks.all())
      options.on_remark({remark.fusion, remark.nodes, remark.obstacle});
  };
  runtime::Shards shards;
  try {
    shards = compile_shards(std::move(model), options, files.open, state, remarks);
  } catch (const Error&) {
    files.verify();  // A change would be the real cause.
    report_remarks();
    throw;
  }
  std::vector<std::filesystem::path> paths = files.verify();
  report_remarks();
  ModelInfo info = info_of(shards, state.model, options);
  return Plan(std::make_shared<const Plan::Impl>(std::move(shards), std::move(info), std::move(paths)));
}

ir::Graph api::read_graph(frontend::ModelSource source, const ModelOptions& options, const FileOpener& open,
                          frontend::ImportState& state) {
  for (const Dims* sizes : {&options.dims, &options.optional_dims, &options.hints}) check_dims(*sizes);
  if (!options.data_folder.empty()) {
    source.external = {};
    source.external.add_folder(options.data_folder);
  }
  source.external.open_with(open);
  for (const auto& [location, content] : options.data_files)
    source.external.add_file(location, {std::make_shared<const Tensor>(content), content.bytes()});
  frontend::ImportOptions importing{options.dims, options.keep_inputs, options.shapes, options.optional_dims};
  for (const auto& [name, tensor] : options.initializers)
    importing.initializers[name] = {view_of(tensor), std::make_shared<const Tensor>(tensor)};
  importing.hints = options.hints;
  return frontend::import_model(source, importing, state);
}

int newest_opset() { return frontend::kNewestOpset; }

Plan compile(const std::filesystem::path& model, const CompileOptions& options) {
  MappedFiles files;
  return compile_mapped(frontend::ModelSource::of_file(model, files.opener()), options, files);
}

Plan compile(std::span<const std::byte> model, const CompileOptions& options) {
  MappedFiles files;
  return compile_mapped(api::source_of(model), options, files);
}

Tensor read_onnx_tensor(const std::filesystem::path& path) {
  // A copy, so as not to keep all of a file of external data.
  const ir::Tensor stored = frontend::read_tensor_file(path);
  return api::to_public(stored.cast(stored.type));
}

std::optional<std::vector<Tensor>> read_onnx_value(
    const std::filesystem::path& path, const ValueInfo& value,
    const std::function<int64_t(std::string_view)>& number_of) {
  const std::optional<std::vector<ir::Tensor>> stored = frontend::read_value_file(path, value, number_of);
  if (!stored) return std::nullopt;
  std::vector<Tensor> tensors;
  for (const ir::Tensor& tensor : *stored) tensors.push_back(api::to_public(tensor.cast(tensor.type)));
  return tensors;
}

void write_onnx_tensor(const std::filesystem::path& path, const std::string& name, const Tensor& tensor) {
  frontend::write_tensor_file(path, name, {api::view_of(tensor)});
}

}  // namespace tilefuse
