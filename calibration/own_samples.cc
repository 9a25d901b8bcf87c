#include "calibration/own_samples.h"

#include <random>

#include "generation/engine.h"
#include "passes/quantization/quantize_weights.h"
#include "support/error.h"

namespace tilefuse::calibration {
namespace {

using Texts = std::vector<std::vector<int64_t>>;

constexpr std::string_view kTask = "sampling text";

bool can_write_text(const ir::Graph& model) {
  try {
    passes::try_paging(model, {});
    return true;
  } catch (const passes::Unpageable&) {
    return false;
  }
}

// Decoding is bound by reading the weights. In int8 it is faster, and writes text that is as good.
generation::Engine engine_for(const ir::Graph& model, const Host& host) {
  constexpr int64_t kBatch = 32;  // More would not be faster, and their cache is large.
  const auto to_int8 = [&](ir::Graph& graph) {
    passes::WeightFormat format = *passes::weight_format_named("int8");
    format.targets.resize(1);
    std::vector<QuantizedLayer> report;
    for (const passes::Layer& layer : passes::find_layers(graph, {}, format.bits())) {
      host.progress(kTask, 0);
      passes::install(layer, passes::round_to_nearest(layer, format), report);
    }
  };
  const auto [shards, decoder] = compile(
      model.clone(), {.precision = {to_int8, ElementType::kInt8}, .paging = passes::Paging()}, host.cpu);
  return {shards, decoder, host.cpu, {}, {.max_sequences = kBatch, .prefix_cache = false}};
}

// Each starts from a random token, and is drawn from the model's own distribution.
Texts write_texts(const ir::Graph& model, int64_t length, std::mt19937_64& random, const Host& host) {
  constexpr int64_t kFewestTexts = 8;
  generation::Engine engine = engine_for(model, host);
  const int64_t each =
      std::min({Sample::kMostTokens, engine.limits().longest_sequence(), ceil_div(length, kFewestTexts)});
  Texts texts(ceil_div(length, each));
  for (std::vector<int64_t>& text : texts) {
    text.push_back(static_cast<int64_t>(random() % engine.limits().decoder.vocabulary));
    engine.add({.prompt = text, .max_new_tokens = each - 1, .temperature = 1, .seed = random()});
  }
  for (int64_t done = 0; !engine.is_idle();) {
    host.progress(kTask, static_cast<double>(done) / static_cast<double>(each * std::ssize(texts)));
    for (const Progress& step : engine.step()) {
      std::ranges::copy(step.tokens, std::back_inserter(texts[step.sequence]));
      done += std::ssize(step.tokens);
    }
  }
  return texts;
}

Texts random_texts(const SampleReader& reader, int64_t length, std::mt19937_64& random) {
  constexpr int64_t kLength = 32;  // Few models have fewer positions.
  const int64_t each = std::max<int64_t>(reader.fixed_length().value_or(kLength), 1);
  Texts texts(std::max<int64_t>(ceil_div(length, each), 4), std::vector<int64_t>(each));
  for (std::vector<int64_t>& text : texts)
    std::ranges::generate(text, [&] { return static_cast<int64_t>(random() % *reader.vocabulary()); });
  return texts;
}

}  // namespace

SourcedSamples make_samples(const ir::Graph& model, int64_t length, uint64_t seed, const Host& host) {
  const SampleReader reader(model);
  if (reader.vocabulary() <= 0) return {};
  std::mt19937_64 random(seed);
  const bool writes = can_write_text(model);
  const Texts texts =
      writes ? write_texts(model, length, random, host) : random_texts(reader, length, random);
  SourcedSamples own{writes ? SampleSource::kOwnText : SampleSource::kRandomTokens};
  try {
    for (const std::vector<int64_t>& text : texts) own.samples.push_back(reader.of_tokens(text));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalidArgument) throw;
    return {};  // It needs more than tokens.
  }
  return own;
}

}  // namespace tilefuse::calibration
