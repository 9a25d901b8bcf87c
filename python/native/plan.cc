#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <thread>

#include "python/native/binding.h"
#include "tilefuse/compile.h"
#include "tilefuse/operator.h"

namespace tilefuse::python {
namespace {

using std::filesystem::path;

nb::list describe(const std::vector<TensorInfo>& tensors) {
  nb::list described;
  for (const auto& [name, type, axes, is_updated] : tensors) {
    nb::list shape;
    for (const auto& [size, formula] : axes) shape.append(size ? nb::cast(*size) : to_str(formula));
    described.append(
        nb::make_tuple(to_str(name), to_str(name_of(type)), bits_of(type), nb::tuple(shape), is_updated));
  }
  return described;
}

// Whether the option is the first of two words, if it is given.
std::optional<bool> read_choice(const nb::kwargs& options, const char* name, const std::string& first,
                                const std::string& second) {
  const nb::object value = options[name];
  if (value.is_none()) return std::nullopt;
  std::string word;
  if (!nb::try_cast(value, word) || (word != first && word != second))
    refuse_option(name, value, ("'" + first + "' or '" + second + "'").c_str());
  return word == first;
}

CompileOptions read_compile_options(const nb::kwargs& given) {
  CompileOptions options;
  read_option(given, "dims", "a mapping of names to integers", options.model.dims);
  std::vector<std::string> kept;
  read_option(given, "keep_inputs", "a list of names", kept);
  options.model.keep_inputs = {kept.begin(), kept.end()};
  read_option(given, "data_folder", "a path", options.model.data_folder);
  read_option(given, "fuse", "True or False", options.fuse);

  read_option(given, "quantize", "the name of a format", options.quantize.format);
  read_option(given, "block_size", kInt64, options.quantize.block_size);
  read_option(given, "exclude", "a list of patterns", options.quantize.exclude);
  if (const std::optional is_float = read_choice(given, "activations", "float", "int8"))
    options.quantize.activations = *is_float ? Activations::kFloat : Activations::kInt8;

  read_option(given, "paged_kv", "True or False", options.paged_kv);
  if (const std::optional is_wide = read_choice(given, "kv_type", "float32", "float16"))
    options.kv_type = *is_wide ? ElementType::kFloat32 : ElementType::kFloat16;

  std::array<int64_t, 3> tile{};
  read_option(given, "tile", "three integers", tile);
  std::tie(options.tile_rows, options.tile_columns, options.tile_depth) = std::tuple_cat(tile);
  read_option(given, "split_k", kInt64, options.split_k);
  read_option(given, "tensor_parallel", kInt32, options.tensor_parallel);
  read_option(given, "comm_turns", kInt64, options.comm_turns);
  read_option(given, "target", "'cpu' or 'cuda'", options.target);
  read_option(given, "tf32", "True or False", options.tf32);
  return options;
}

Plan compile_model(const auto& model, const nb::kwargs& given) {
  CompileOptions options = read_compile_options(given);
  WithoutGil without_gil;
  options.on_progress = [&, caller = std::this_thread::get_id()](std::string_view, double) {
    if (std::this_thread::get_id() == caller) without_gil.check_signals();
  };
  return compile(model, options);
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_static(
          "load", [](const path& file, bool verify_weights) { return Plan::load(file, {verify_weights}); },
          nb::call_guard<WithoutGil>())
      .def_static("is_plan_file", &Plan::is_plan_file)
      .def("save", &Plan::save, nb::call_guard<WithoutGil>())
      .def("inputs", [](const Plan& plan) { return describe(plan.inputs()); })
      .def("outputs", [](const Plan& plan) { return describe(plan.outputs()); })
      .def("ranks", &Plan::ranks);
  module.def("compile_file",
             [](const path& model, const nb::kwargs& given) { return compile_model(model, given); });
  module.def("compile_bytes", [](const nb::bytes& model, const nb::kwargs& given) {
    return compile_model(std::span(static_cast<const std::byte*>(model.data()), model.size()), given);
  });
  module.def("load_plugin", load_plugin, nb::call_guard<WithoutGil>());
}

}  // namespace tilefuse::python
