#include "runtime/model_metadata.h"

#include <algorithm>
#include <ranges>

#include "ir/graph/attributes.h"
#include "ir/model_info.h"
#include "ir/paged_inputs.h"
#include "runtime/declared_states.h"
#include "runtime/plan.pb.h"
#include "support/error.h"

namespace tilefuse::runtime {
namespace {

using Kind = ValueInfo::Kind;
using Messages = google::protobuf::RepeatedPtrField<schema::Value>;

void encode(std::span<const ValueInfo> values, Messages& messages) {
  for (const ValueInfo& value : values) {
    schema::Value& message = *messages.Add();
    message.set_name(value.name);
    message.set_kind(value.kind == Kind::kSequence ? schema::Value::SEQUENCE
                     : value.kind == Kind::kMaps   ? schema::Value::MAPS
                                                   : schema::Value::TENSOR);
    message.set_is_optional(value.is_optional);
    message.set_element_type(name_of(value.type));
    message.set_is_text(value.is_text);
    message.set_has_rank(value.shape.has_value());
    for (const Dim& axis : value.shape.value_or(std::vector<Dim>())) {
      schema::Value::Axis& stored = *message.add_shape();
      if (const auto* size = std::get_if<int64_t>(&axis)) stored.set_size(*size);
      if (const auto* name = std::get_if<std::string>(&axis)) stored.set_name(*name);
    }
    message.mutable_keys()->Add(value.keys.begin(), value.keys.end());
    message.set_has_text_keys(value.has_text_keys);
  }
}

std::vector<ValueInfo> decode(const Messages& messages) {
  std::vector<ValueInfo> values;
  for (const schema::Value& message : messages) {
    ValueInfo& value = values.emplace_back(message.name());
    value.kind = message.kind() == schema::Value::SEQUENCE ? Kind::kSequence
                 : message.kind() == schema::Value::MAPS   ? Kind::kMaps
                                                           : Kind::kTensor;
    value.is_optional = message.is_optional();
    ir::parse(message.element_type(), value.type);
    value.is_text = message.is_text();
    std::vector<Dim> shape;
    for (const schema::Value::Axis& axis : message.shape())
      shape.push_back(axis.has_size() ? Dim(axis.size()) : axis.has_name() ? Dim(axis.name()) : Dim());
    if (message.has_rank()) value.shape = std::move(shape);
    value.keys = std::ranges::to<std::vector>(message.keys());
    value.has_text_keys = message.has_text_keys();
  }
  return values;
}

void encode(const Quantization& quantization, schema::Quantization& message) {
  message.set_is_calibrated(quantization.is_calibrated);
  message.set_source(static_cast<schema::Quantization::Source>(quantization.source));
  for (const QuantizedLayer& layer : quantization.layers) {
    schema::Quantization::Layer& stored = *message.add_layers();
    stored.mutable_nodes()->Add(layer.nodes.begin(), layer.nodes.end());
    stored.mutable_shape()->Add(layer.shape.begin(), layer.shape.end());
    stored.set_bytes_before(layer.bytes_before);
    stored.set_bytes_after(layer.bytes_after);
    stored.set_relative_error(layer.relative_error);
    stored.set_format(layer.format);
    if (layer.output_error) stored.set_output_error(*layer.output_error);
  }
  if (!quantization.divergence) return;
  const auto& [rows, relative_error, cosine, agreement, predictions] = *quantization.divergence;
  schema::Quantization::Divergence& divergence = *message.mutable_divergence();
  divergence.set_rows(rows);
  divergence.set_relative_error(relative_error);
  divergence.set_cosine(cosine);
  divergence.set_agreement(agreement);
  if (!predictions) return;
  divergence.mutable_predictions()->set_kl(predictions->kl);
  divergence.mutable_predictions()->set_perplexity(predictions->perplexity);
  divergence.mutable_predictions()->set_original_perplexity(predictions->original_perplexity);
}

Quantization decode(const schema::Quantization& message) {
  Quantization quantization{message.is_calibrated()};
  if (schema::Quantization::Source_IsValid(message.source()))
    quantization.source = static_cast<SampleSource>(message.source());
  for (const schema::Quantization::Layer& layer : message.layers()) {
    quantization.layers.push_back(
        {std::ranges::to<std::vector>(layer.nodes()), std::ranges::to<std::vector>(layer.shape()),
         layer.bytes_before(), layer.bytes_after(), layer.relative_error(), layer.format(),
         layer.has_output_error() ? std::optional(layer.output_error()) : std::nullopt});
  }
  if (!message.has_divergence()) return quantization;
  const schema::Quantization::Divergence& stored = message.divergence();
  Divergence divergence{stored.rows(), stored.relative_error(), stored.cosine(), stored.agreement()};
  if (const schema::Quantization::Predictions& predictions = stored.predictions(); stored.has_predictions())
    divergence.predictions = {predictions.kl(), predictions.perplexity(), predictions.original_perplexity()};
  quantization.divergence = divergence;
  return quantization;
}

using Entries = google::protobuf::RepeatedPtrField<schema::Model::Entry>;

void encode(const std::map<std::string, std::string>& map, Entries& entries) {
  for (const auto& [key, value] : map) {
    schema::Model::Entry& entry = *entries.Add();
    entry.set_key(key);
    entry.set_value(value);
  }
}

std::map<std::string, std::string> decode(const Entries& entries) {
  std::map<std::string, std::string> map;
  for (const schema::Model::Entry& entry : entries) map[entry.key()] = entry.value();
  return map;
}

void encode(const DecoderInfo& decoder, schema::Decoder& message) {
  message.set_vocabulary(decoder.vocabulary);
  message.set_context(decoder.context);
  message.set_restart_length(decoder.restart_length);
  message.set_unpaged_reason(decoder.unpaged_reason);
  for (const auto& [input, kind, window] : decoder.states) {
    schema::Decoder::State& state = *message.add_states();
    state.set_input(input);
    state.set_kind(static_cast<schema::Decoder::State::Kind>(kind));
    state.set_window(window);
  }
}

DecoderInfo decode(const schema::Decoder& message) {
  DecoderInfo decoder{
      message.vocabulary(), message.context(), message.restart_length(), {}, message.unpaged_reason()};
  for (const schema::Decoder::State& state : message.states()) {
    if (!schema::Decoder::State::Kind_IsValid(state.kind()))
      fail(ErrorKind::kInvalidPlan, "it has a kind of state that this release does not know");
    decoder.states.push_back({state.input(), static_cast<StateInfo::Kind>(state.kind()), state.window()});
  }
  return decoder;
}

bool are_made_of(std::span<const ValueInfo> values, std::span<const ir::Port> ports) {
  const auto element = [](const ir::Port& port) { return port.type.element; };
  return std::ranges::equal(ir::ports_of(values), ports, {}, element, element);
}

}  // namespace

void encode_model(const ModelInfo& model, schema::Model& message) {
  message.set_producer_name(model.producer_name);
  message.set_graph_name(model.graph_name);
  message.set_domain(model.domain);
  message.set_description(model.description);
  message.set_graph_description(model.graph_description);
  if (model.version) message.set_version(*model.version);
  encode(model.metadata, *message.mutable_metadata());
  encode(model.files, *message.mutable_files());
  if (model.decoder) encode(*model.decoder, *message.mutable_decoder());
  encode(model.inputs, *message.mutable_inputs());
  encode(model.outputs, *message.mutable_outputs());
  encode(model.overridable, *message.mutable_overridable());
  message.mutable_strings()->Add(model.strings.begin(), model.strings.end());
  if (!model.quantization.layers.empty()) encode(model.quantization, *message.mutable_quantization());
}

ModelInfo decode_model(const schema::Model& message, const Plan& plan) {
  const ir::Signature& signature = plan.signature;
  ModelInfo model{message.producer_name(), message.graph_name(), message.domain(), message.description(),
                  message.graph_description()};
  if (message.has_version()) model.version = message.version();
  model.metadata = decode(message.metadata());
  model.files = decode(message.files());
  model.decoder = message.has_decoder() ? decode(message.decoder()) : infer_decoder(plan);
  if (model.decoder) check_decoder(*model.decoder, signature);
  model.inputs = decode(message.inputs());
  model.outputs = decode(message.outputs());
  model.overridable = decode(message.overridable());
  model.strings = std::ranges::to<std::vector>(message.strings());
  model.quantization = decode(message.quantization());
  if (model.outputs.empty()) return ir::with_ports(std::move(model), signature);
  if (!are_made_of(model.inputs, ir::paged::callers_inputs(signature)) ||
      !are_made_of(model.outputs, signature.outputs))
    fail(ErrorKind::kInvalidPlan, "its tensors are not those of the model's inputs and outputs");
  return model;
}

}  // namespace tilefuse::runtime
