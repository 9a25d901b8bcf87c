#include "tilefuse/generator.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/native/binding.h"

namespace tilefuse::python {
namespace {

using Stream = Generator::Stream;

constexpr const char* kNumber = "a number";
constexpr const char* kTokens = "a list of token numbers";

const char* name_of(Finish finish) {
  switch (finish) {
    case Finish::kLength: return "length";
    case Finish::kStop: return "stop";
    case Finish::kFailed: return "failed";
    case Finish::kInvalidLogits: break;
  }
  return "invalid_logits";
}

void make_generator(Generator* self, const Plan& plan, const nb::kwargs& given) {
  GeneratorOptions options;
  read_option(given, "threads", kInt32, options.session.threads);
  read_option(given, "kv_blocks", kInt64, options.kv_blocks);
  read_option(given, "kv_block_size", kInt64, options.kv_block_size);
  read_option(given, "max_sequences", kInt64, options.max_sequences);
  read_option(given, "prompt_chunk", kInt64, options.prompt_chunk);
  read_option(given, "speculate", kInt64, options.speculate);
  read_option(given, "prefix_cache", "True or False", options.prefix_cache);
  read_option(given, "communicator", "a Communicator", options.session.communicator);
  const WithoutGil without_gil;
  new (self) Generator(plan, options);
}

int64_t add(Stream& self, const nb::kwargs& given) {
  Request request;
  read_option(given, "prompt", kTokens, request.prompt);
  read_option(given, "max_new_tokens", kInt64, request.max_new_tokens);
  read_option(given, "stop_tokens", kTokens, request.stop_tokens);
  read_option(given, "temperature", kNumber, request.temperature);
  read_option(given, "top_k", kInt64, request.top_k);
  read_option(given, "top_p", kNumber, request.top_p);
  read_option(given, "seed", "an integer from 0 to 2**64 - 1", request.seed);
  read_option(given, "min_p", kNumber, request.min_p);
  read_option(given, "repetition_penalty", kNumber, request.repetition_penalty);
  read_option(given, "presence_penalty", kNumber, request.presence_penalty);
  read_option(given, "frequency_penalty", kNumber, request.frequency_penalty);
  read_option(given, "logit_bias", "a mapping of token numbers to numbers", request.logit_bias);
  read_option(given, "allowed_tokens", kTokens, request.allowed_tokens);
  read_option(given, "guided", "True or False", request.is_guided);
  read_option(given, "logprobs", kInt64, request.logprobs);
  read_option(given, "prompt_logprobs", kInt64, request.prompt_logprobs);
  read_option(given, "n", kInt64, request.n);
  request.encoder_inputs = copies_of(nb::cast<NamedArrays>(given["encoder_inputs"]));
  const WithoutGil without_gil;
  return self.add(std::move(request));
}

nb::list describe(const std::vector<TokenLogprob>& logprobs) {
  nb::list entries;
  for (const auto& [token, logprob, top] : logprobs) entries.append(nb::make_tuple(token, logprob, top));
  return entries;
}

nb::list read(Stream& self) {
  nb::list entries;
  for (const Progress& one : without_gil([&] { return self.read(); })) {
    entries.append(nb::make_tuple(
        one.sequence, one.tokens, one.finish ? nb::str(name_of(*one.finish)) : nb::object(nb::none()),
        one.seed, one.finish == Finish::kFailed ? to_str(one.error) : nb::object(nb::none()),
        one.cached_tokens, describe(one.logprobs), describe(one.prompt_logprobs)));
  }
  return entries;
}

void allow(Generator& self, int64_t sequence,
           const nb::ndarray<const uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>& mask) {
  const WithoutGil without_gil;
  self.allow(sequence, {mask.data(), mask.size()});
}

nb::dict statistics(const Generator& self) {
  const GeneratorStatistics totals = without_gil([&] { return self.statistics(); });
  nb::dict fields;
  fields["steps"] = totals.steps;
  fields["prompt_tokens"] = totals.prompt_tokens;
  fields["prompt_seconds"] = totals.prompt_seconds;
  fields["decoded_tokens"] = totals.decoded_tokens;
  fields["decode_seconds"] = totals.decode_seconds;
  fields["drafted_tokens"] = totals.drafted_tokens;
  fields["accepted_tokens"] = totals.accepted_tokens;
  fields["cache_bytes"] = totals.cache_bytes;
  fields["cached_tokens"] = totals.cached_tokens;
  fields["preemptions"] = totals.preemptions;
  fields["running"] = totals.running;
  fields["waiting"] = totals.waiting;
  fields["blocks"] = totals.blocks;
  fields["blocks_in_use"] = totals.blocks_in_use;
  return fields;
}

}  // namespace

void bind_generator(nb::module_& module) {
  const nb::call_guard<WithoutGil> released;
  nb::class_<Generator>(module, "Generator")
      .def("__init__", make_generator)
      .def("open_stream", &Generator::open_stream)
      .def("allow", allow)
      .def("is_idle", &Generator::is_idle, released)
      .def("vocabulary_size", &Generator::vocabulary_size)
      .def("context_length", &Generator::context_length)
      .def("unpaged_reason", [](const Generator& self) { return to_str(self.unpaged_reason()); })
      .def("takes_encoder_inputs", &Generator::takes_encoder_inputs)
      .def("statistics", statistics);
  nb::class_<Stream>(module, "Stream")
      .def("add", add)
      .def("cancel", &Stream::cancel, released)
      .def("cancel_all", &Stream::cancel_all, released)
      .def("advance", &Stream::advance, released)
      .def("read", read)
      .def("is_idle", &Stream::is_idle, released);
}

}  // namespace tilefuse::python
