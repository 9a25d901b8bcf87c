#include <ranges>

#include "api/bridge.h"
#include "api/compiling.h"
#include "api/decoder_files.h"
#include "api/decoder_graphs.h"
#include "api/quantizing.h"
#include "ir/graph/printer.h"
#include "ir/model_info.h"
#include "ir/paged_inputs.h"
#include "passes/driver/extract.h"
#include "passes/quantization/layers.h"
#include "passes/stages.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse::api {
namespace {

using schedule::Entry;

int64_t in_range(std::string_view what, int64_t value, int64_t limit) {
  if (value < 0 || value > limit)
    fail(ErrorKind::kInvalidArgument, "{} is {}, but must be from 0 to {}", what, value, limit);
  return value;
}

std::optional<ElementType> cache_type_of(const CompileOptions& options) {
  const std::optional<ElementType> type = options.kv_type;
  if (type && !options.paged_kv)
    fail(ErrorKind::kInvalidArgument, "a type for the cache needs a paged cache");
  if (type && type != ElementType::kFloat32 && type != ElementType::kFloat16 && type != ElementType::kInt8)
    fail(ErrorKind::kInvalidArgument, "the cache can be float32, float16 or int8, but not {}", *type);
  if (type == ElementType::kInt8 && options.target != "cpu")
    fail(ErrorKind::kUnsupported, "only the CPU has a cache of int8");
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

class Pipeline {
 public:
  Pipeline(const CompileOptions& options, const FileOpener& open, frontend::ImportState& state,
           ir::Remarks& remarks)
      : options_(options),
        open_(open),
        state_(state),
        remarks_(remarks),
        tuning_(tuning_of(options)),
        device_(find_device(options.target)),
        cache_type_(cache_type_of(options)),
        quantizing_(calibration_options_of(options)),
        manager_(remarks, observer_of(options)) {
    check_ranks(options.tensor_parallel);
    if (!options.paged_kv && !(options.encoder.empty() && options.tokenizer_folder.empty()))
      fail(ErrorKind::kInvalidArgument, "an encoder or a tokenizer's folder needs a paged cache");
  }

  runtime::Shards run(frontend::ModelSource model) {
    progress("reading the model", 0);
    const std::string name = model.name;
    ir::Graph graph;
    // Only a decoder may be read again.
    manager_.whole_stage("import", graph, [&] {
      graph = read_graph(options_.paged_kv ? model : std::move(model), options_.model, open_, state_);
    });
    return with_context(name, [&] {
      return options_.paged_kv ? compile_decoder(model, std::move(graph)) : compile(std::move(graph));
    });
  }

 private:
  void progress(std::string_view stage, double fraction) const {
    if (options_.on_progress) options_.on_progress(stage, fraction);
  }

  runtime::Shards compile_decoder(const frontend::ModelSource& model, ir::Graph graph) {
    ModelInfo& info = state_.model;
    info.files = read_text_files(model.path, options_);
    std::optional<ir::DecoderPorts> ports;
    try {
      ports = ir::DecoderPorts::of(graph.signature());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): paging does not go by the names of pasts.
    }
    const auto reimport = [&](const frontend::ImportOptions& changes) {
      frontend::ImportState own;
      ModelOptions reading = options_.model;
      reading.optional_dims.merge(Dims(std::exchange(reading.dims, {})));
      return read_graph(model, reading, open_, own, changes);
    };

    runtime::Shards shards;
    try {
      PageableGraphs graphs =
          ports ? pageable_graphs(graph, *ports, reimport) : PageableGraphs{graph.clone()};
      add_encoder(model, graph.signature(), graphs.entries);
      graph = {};  // It would hold on to the weights.
      shards = compile(std::move(graphs.step), std::move(graphs.entries),
                       passes::Paging{cache_type_, graphs.is_cached_branch});
      info = ir::with_ports(std::move(info), shards.front().signature);
    } catch (const passes::Unpageable& refusal) {
      const std::string reason = fmt::format("its cache cannot be paged: {}", refusal.what());
      if (!ports) fail(ErrorKind::kUnsupported, "{}", reason);
      graph = reimport({});
      std::vector<Entry> entries;
      add_encoder(model, graph.signature(), entries);
      shards = compile(std::move(graph), std::move(entries));
      info.decoder = ports->unpaged(shards.front().signature, reason);
      info.decoder->restart_length = longrope_switch(info.files).value_or(0);
    }
    int64_t& context = info.decoder.value().context;
    if (context == ir::kUsualContext)
      context = std::min(context, trained_context(info.files).value_or(context));
    return shards;
  }

  void add_encoder(const frontend::ModelSource& decoder, const ir::Signature& signature,
                   std::vector<Entry>& entries) {
    if (!std::ranges::contains(signature.inputs, ir::paged::kHiddenStates, &ir::Port::name)) {
      if (!options_.encoder.empty())
        fail(ErrorKind::kInvalidArgument, "it has no input {}, so it takes no encoder",
             quote(ir::paged::kHiddenStates));
      return;
    }
    if (quantizing_ && (!quantizing_->samples.empty() || quantizing_->most_plan_bytes > 0))
      fail(ErrorKind::kUnsupported,
           "an encoder-decoder cannot be calibrated on inputs, or aimed at a size, for generating");
    const std::optional<std::filesystem::path> path = find_encoder(decoder.path, options_);
    if (!path) return;
    frontend::ImportState own;
    const ir::Graph encoder = read_graph(frontend::ModelSource::of_file(*path, open_), {}, open_, own);
    entries.push_back({std::string(ir::paged::kEncode),
                       passes::extract(encoder, {&passes::outputs_of(encoder).front(), 1})});
  }

  runtime::Shards compile(ir::Graph graph, std::vector<Entry> entries = {},
                          const std::optional<passes::Paging>& paging = std::nullopt) {
    progress("optimizing", 0);
    std::vector<ir::Graph*> all{&graph};
    for (Entry& entry : entries) all.push_back(&entry.graph);
    passes::check_exclusions(all, options_.quantize.exclude);

    state_.model.quantization = {};
    passes::Optimized optimized = optimize(std::move(graph), options_.tensor_parallel, paging);
    state_.model.decoder = std::move(optimized.decoder);
    for (Entry& entry : entries)
      entry.graph = std::move(optimize(std::move(entry.graph), 1, std::nullopt).shards.front());
    if (options_.quantize.on_layer)
      std::ranges::for_each(state_.model.quantization.layers, options_.quantize.on_layer);

    const auto packing = [&](int64_t done, int64_t total) {
      progress("packing weights", total > 0 ? static_cast<double>(done) / static_cast<double>(total) : 1);
    };
    runtime::Shards plans;
    manager_.whole_stage("schedule", {}, [&] {
      plans = schedule::make_plans(std::move(optimized.shards), device_, {tuning_, packing}, remarks_,
                                   std::move(entries));
    });
    return plans;
  }

  passes::Optimized optimize(ir::Graph graph, int ranks, const std::optional<passes::Paging>& paging) {
    passes::Options optimizing{
        .fuse = options_.fuse,
        .precision = {.activations = api::activation_type(options_.quantize.activations),
                      .excluded = options_.quantize.exclude},
        .ranks = ranks,
        .paging = paging,
        .sums_scaled_codes_exactly = device_.sums_scaled_codes_exactly(),
        .takes_prologues = &device_ == &device_.host()};
    optimizing.precision.reads_only_weights =
        quantizing_ && !quantizing_->calibrates && quantizing_->samples.empty();
    if (quantizing_)
      optimizing.precision.quantize_weights = [this, rest = optimizing](ir::Graph& model) {
        quantize(model, quantizing_.value(), rest);
      };

    passes::Optimized optimized = passes::optimize(std::move(graph), optimizing, manager_);
    for (const ir::Graph& shard : optimized.shards) {
      if (options_.on_graph) options_.on_graph(ir::print(shard));
    }
    for (const auto& [nodes, weight_bytes, reason] : optimized.replicas) {
      if (options_.on_replicated) options_.on_replicated({nodes.names(), weight_bytes, reason});
    }
    return optimized;
  }

  // `rest` is how the graph will be optimized afterwards.
  void quantize(ir::Graph& graph, calibration::Options how, const passes::Options& rest) {
    if (how.calibrates && rest.paging)
      passes::try_paging(graph, *rest.paging);  // Or else minutes may be lost.
    how.plan_bytes = [&](ir::Graph candidate, const Quantization& quantization) {
      ir::Remarks unread;
      passes::PassManager manager(unread);
      passes::Optimized optimized = passes::optimize(std::move(candidate), rest, manager);
      const runtime::Shards shards =
          schedule::make_plans(std::move(optimized.shards), device_, {tuning_}, unread);
      ModelInfo info = rest.paging ? ir::with_ports(state_.model, shards.front().signature) : state_.model;
      info.quantization = quantization;
      info.decoder = optimized.decoder;
      return runtime::file_bytes_of(shards, info);
    };
    Quantization own =
        calibration::quantize(graph, how, {find_device("cpu"), std::bind_front(&Pipeline::progress, this)});
    Quantization& all = state_.model.quantization;
    if (all.layers.empty()) {
      all = std::move(own);
    } else {
      std::ranges::move(own.layers, std::back_inserter(all.layers));
    }
  }

  const CompileOptions& options_;
  const FileOpener& open_;
  frontend::ImportState& state_;
  ir::Remarks& remarks_;
  runtime::Tuning tuning_;
  const runtime::Device& device_;
  std::optional<ElementType> cache_type_;
  std::optional<calibration::Options> quantizing_;
  passes::PassManager manager_;
};

}  // namespace

runtime::Shards run_pipeline(frontend::ModelSource model, const CompileOptions& options,
                             const FileOpener& open, frontend::ImportState& state, ir::Remarks& remarks) {
  return Pipeline(options, open, state, remarks).run(std::move(model));
}

}  // namespace tilefuse::api
