#include "support/text_options.h"
#include "tilefuse/compile.h"

namespace tilefuse {

void set_option(CompileOptions& options, std::string_view name, std::string_view value) {
  const auto set_dim = [&](std::string_view text) {
    const size_t equals = text.rfind('=');
    if (equals == std::string_view::npos) fail(ErrorKind::kInvalidArgument, "{} is not NAME=N", quote(text));
    options.model.dims[std::string(text.substr(0, equals))] = parse_number<int64_t>(text.substr(equals + 1));
  };
  QuantizeOptions& quantize = options.quantize;
  const Setters setters{
      {"activations",
       word_into(quantize.activations, {{"float", Activations::kFloat}, {"int8", Activations::kInt8}})},
      {"block_size", number_into(quantize.block_size)},
      {"comm_turns", number_into(options.comm_turns)},
      {"data_folder", [&](std::string_view folder) { options.model.data_folder = folder; }},
      {"dim", set_dim},
      {"exclude", [&](std::string_view pattern) { quantize.exclude.emplace_back(pattern); }},
      {"fuse", flag_into(options.fuse)},
      {"keep_input", [&](std::string_view input) { options.model.keep_inputs.emplace(input); }},
      {"kv_type",
       word_into(options.kv_type, {{"float16", ElementType::kFloat16}, {"float32", ElementType::kFloat32}})},
      {"paged_kv", flag_into(options.paged_kv)},
      {"quantize", [&](std::string_view format) { quantize.format = format; }},
      {"split_k", number_into(options.split_k)},
      {"target", [&](std::string_view target) { options.target = target; }},
      {"tensor_parallel", number_into(options.tensor_parallel)},
      {"tf32", flag_into(options.tf32)},
  };
  apply_option(setters, name, value);
}

}  // namespace tilefuse
