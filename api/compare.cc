#include <ranges>

#include "api/compiling.h"
#include "api/quantizing.h"
#include "api/running.h"
#include "calibration/divergence.h"
#include "calibration/own_samples.h"
#include "calibration/sweep.h"
#include "generation/limits.h"
#include "generation/running/paged_runner.h"
#include "support/error.h"
#include "support/mapped_files.h"

namespace tilefuse {
namespace {

using Run = std::function<ir::Tensor(const calibration::Sample&)>;

bool is_paged(const Plan& plan) {
  return plan.model().decoder && plan.model().decoder->unpaged_reason.empty();
}

// Gives the logits after each token. Every sample is alone in the cache.
Run paged_run(const api::Launch& launch, const DecoderInfo& decoder) {
  return [launch, decoder](const calibration::Sample& sample) {
    if (sample.tokens.empty())
      fail(ErrorKind::kInvalidArgument, "a paged plan takes one sequence of tokens as a sample");
    GeneratorOptions options;
    options.kv_blocks = ceil_div(sample.length(), options.kv_block_size);
    options.max_sequences = 1;
    const runtime::Device& device = api::find_device(launch.shards->front().target);
    const generation::StateLayout layout =
        generation::Limits::of(*launch.shards, decoder, device, launch.queue, options).layout;
    if (layout.has_written_once)
      fail(ErrorKind::kUnsupported,
           "the paged plan of an encoder-decoder cannot be compared; compile it unpaged");
    generation::PagedRunner runner(launch.shards, decoder, layout, device, launch.queue);
    const auto blocks = std::ranges::to<std::vector>(std::views::iota(int64_t{0}, layout.blocks));
    const generation::BatchEntry entry{
        .sequence = 0,
        .first_position = 0,
        .tokens = sample.tokens,
        .logit_count = sample.length(),
        .is_long = decoder.restart_length > 0 && sample.length() > decoder.restart_length,
        .blocks = blocks,
        .window_blocks = blocks};
    const std::expected<ir::TensorView, Error> logits = runner.run({&entry, 1});
    if (!logits) throw Error(logits.error());
    return ir::Tensor{*logits}.cast(ElementType::kFloat32);
  };
}

Run plain_run(const Plan& plan, const ir::Graph& model) {
  const ir::Signature& signature = model.signature();
  if (!std::ranges::equal(plan.inputs(), signature.inputs, {}, &TensorInfo::name, &ir::Port::name) ||
      !std::ranges::equal(plan.outputs(), signature.outputs, {}, &TensorInfo::name, &ir::Port::name))
    fail(ErrorKind::kInvalidArgument, "the plan was not compiled from it: their inputs or outputs differ");
  const auto judged =
      std::ranges::find(model.outputs(), calibration::judged_output(model)) - model.outputs().begin();
  return [session = std::make_shared<Session>(plan), judged](const calibration::Sample& sample) {
    std::vector<Tensor> inputs;
    for (const ir::Tensor& input : sample.inputs) inputs.push_back(api::to_public(input));
    const auto output = std::make_shared<const Tensor>(session->run(inputs)[judged]);
    return ir::Tensor{api::view_of(*output), output};
  };
}

Comparison compare_graph(ir::Graph& model, const api::Launch& launch, const Plan& plan,
                         std::span<const Sample> given) {
  constexpr int64_t kOwnLength = 2048;
  constexpr uint64_t kSeed = 1;  // Calibration has another, so this text is new to the plan.
  // The outputs of this many tokens are held at once.
  constexpr int64_t kRoundLength = 2048;
  if (!calibration::judged_output(model))
    fail(ErrorKind::kInvalidArgument, "it has no output of floats to compare");
  const Run run = is_paged(plan) ? paged_run(launch, plan.model().decoder.value()) : plain_run(plan, model);
  const calibration::Host host{api::find_device("cpu"), [](std::string_view, double) {}};
  const auto [source, samples] =
      given.empty()
          ? calibration::make_samples(model, kOwnLength, kSeed, host)
          : calibration::SourcedSamples{SampleSource::kGiven,
                                        calibration::SampleReader(model).read(api::tensors_of(given))};
  if (samples.empty()) fail(ErrorKind::kInvalidArgument, "it needs samples to compare on");

  const std::vector<passes::Layer> layers = passes::find_layers(model, {}, 0);
  calibration::DivergenceMeter meter(calibration::predicts_tokens(model));
  for (std::span<const calibration::Sample> left = samples; !left.empty();) {
    const std::span<const calibration::Sample> round = calibration::leading(left, kRoundLength);
    for (const auto [sample, original] :
         std::views::zip(round, calibration::judged_outputs(model, layers, round, host)))
      meter.add(sample, original, run(sample));
    left = left.subspan(round.size());
  }
  if (meter.result().rows == 0)
    fail(ErrorKind::kInvalidArgument,
         "the plan was not compiled from it: their outputs have different sizes");
  return {source, meter.result()};
}

}  // namespace

Comparison compare(const std::filesystem::path& model, const Plan& plan, std::span<const Sample> samples,
                   const ModelOptions& options) {
  const api::Launch launch = api::Launch::of(plan, {});
  ModelOptions reading = options;
  for (const ValueInfo& input : plan.model().inputs) {
    if (is_paged(plan)) break;
    reading.keep_inputs.insert(input.name);
    if (input.shape) reading.shapes.try_emplace(input.name, *input.shape);
  }
  MappedFiles files;
  frontend::ModelSource source = frontend::ModelSource::of_file(model, files.opener());
  const std::string name = source.name;
  frontend::ImportState state;
  ir::Graph graph = api::read_graph(std::move(source), reading, files.opener(), state);
  const Comparison comparison = with_context(name, [&] {
    ir::Remarks remarks;
    passes::PassManager manager(remarks);
    passes::canonicalize(graph, manager);
    return compare_graph(graph, launch, plan, samples);
  });
  files.check_unchanged();
  return comparison;
}

}  // namespace tilefuse
