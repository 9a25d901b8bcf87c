#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "python/native/binding.h"
#include "python/native/shared_generator.h"

namespace tilefuse::python {
namespace {

const char* name_of(Finish finish) {
  switch (finish) {
    case Finish::kLength: return "length";
    case Finish::kStop: return "stop";
    case Finish::kFailed: return "failed";
    case Finish::kInvalidLogits: break;
  }
  return "invalid_logits";
}

void make_generator(SharedGenerator* self, const Plan& plan, const nb::kwargs& given) {
  GeneratorOptions options;
  read_option(given, "threads", kInt32, options.session.threads);
  read_option(given, "kv_blocks", kInt64, options.kv_blocks);
  read_option(given, "kv_block_size", kInt64, options.kv_block_size);
  read_option(given, "max_sequences", kInt64, options.max_sequences);
  read_option(given, "prompt_chunk", kInt64, options.prompt_chunk);
  read_option(given, "speculate", kInt64, options.speculate);
  const WithoutGil without_gil;
  new (self) SharedGenerator(plan, options);
}

int64_t add(SharedGenerator& self, int64_t reader, const nb::kwargs& given) {
  Request request;
  read_option(given, "prompt", "a list of token numbers", request.prompt);
  read_option(given, "max_new_tokens", kInt64, request.max_new_tokens);
  read_option(given, "stop_tokens", "a list of token numbers", request.stop_tokens);
  read_option(given, "temperature", "a number", request.temperature);
  read_option(given, "top_k", kInt64, request.top_k);
  read_option(given, "top_p", "a number", request.top_p);
  read_option(given, "seed", "an integer from 0 to 2**64 - 1", request.seed);
  const WithoutGil without_gil;
  return self.add(reader, std::move(request));
}

template <class Function>
auto without_gil(const Function& function) {
  const WithoutGil released;
  return function();
}

nb::list read(SharedGenerator& self, int64_t reader) {
  nb::list entries;
  for (const auto& [sequence, tokens, finish, seed, error] : without_gil([&] { return self.read(reader); })) {
    entries.append(nb::make_tuple(sequence, tokens,
                                  finish ? nb::str(name_of(*finish)) : nb::object(nb::none()), seed,
                                  finish == Finish::kFailed ? to_str(error) : nb::object(nb::none())));
  }
  return entries;
}

nb::dict statistics(SharedGenerator& self) {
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
  return fields;
}

}  // namespace

void bind_generator(nb::module_& module) {
  const nb::call_guard<WithoutGil> released;
  nb::class_<SharedGenerator>(module, "Generator")
      .def("__init__", make_generator)
      .def("add", add)
      .def("cancel", &SharedGenerator::cancel, nb::arg(), nb::arg().none(), released)
      .def("advance", &SharedGenerator::advance, released)
      .def("read", read)
      .def("is_idle", &SharedGenerator::is_idle, released)
      .def("limits", &SharedGenerator::limits, released)
      .def("statistics", statistics);
}

}  // namespace tilefuse::python
