// The importer, and all that follows it. What compiles must also load.
#include <fmt/format.h>

#include "api/bridge.h"
#include "backend/schedule/scheduler.h"
#include "frontend/importer.h"
#include "passes/quantization/quantize_weights.h"
#include "passes/stages.h"
#include "runtime/plan_metadata.h"
#include "tests/fuzz/harness.h"

namespace tilefuse::fuzz {
namespace {

// The length picks the options, so that a mutant is a plain ONNX file.
passes::Options options_for(size_t length) {
  passes::Options options{.fuse = length % 8 != 0,
                          .ranks = length % 8 == 1 ? 2 : 1,
                          .paging = length % 16 == 2 ? std::optional(passes::Paging()) : std::nullopt};
  if (length % 8 != 3) return options;
  options.precision.quantize_weights = [=](ir::Graph& model) {
    const passes::WeightFormat& format =
        passes::weight_formats()[length / 8 % passes::weight_formats().size()];
    std::vector<QuantizedLayer> report;
    for (const passes::Layer& layer : passes::find_layers(model, {}, format.bits()))
      passes::install(layer, passes::round_to_nearest(layer, format), report);
  };
  return options;
}

runtime::Shards reloaded(const runtime::Shards& shards, const ModelInfo& model) {
  const auto weights = std::make_shared<std::string>();
  const auto append = [&](const runtime::Weight& weight) {
    const size_t offset = round_up(std::ssize(*weights), kAlignment);
    weights->resize(offset);
    weights->append(weight.data.text());
    return offset;
  };
  const std::string metadata = runtime::encode_metadata(shards, model, append, /*block_checksums=*/{});
  try {
    return runtime::decode_metadata(metadata, {weights, std::as_bytes(std::span(*weights))}, api::find_device)
        .shards;
  } catch (const Error& error) {
    throw Error(ErrorKind::kInternal, fmt::format("it compiles, but does not load: {}", error.what()));
  }
}

}  // namespace

void try_input(std::string_view bytes) {
  frontend::ImportState state;
  ir::Graph graph =
      frontend::import_model({"the model", {nullptr, std::as_bytes(std::span(bytes))}}, {}, state);
  ir::Remarks remarks;
  passes::PassManager manager(remarks, {}, passes::PassManager::Verify::kEachPass);
  const passes::Options options = options_for(bytes.size());
  passes::Optimized optimized;
  try {
    optimized = passes::optimize(std::move(graph), options, manager);
  } catch (const passes::Unpageable&) {
    return;
  }
  const runtime::Shards shards =
      schedule::make_plans(std::move(optimized.shards), api::find_device("cpu"), {}, remarks);
  reloaded(shards, options.paging ? ModelInfo{.decoder = optimized.decoder} : state.model);
  exercise(shards);
}

}  // namespace tilefuse::fuzz
