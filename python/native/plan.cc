#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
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

// Names and values, as text. They are bytes, since a path or a node's name need not be UTF-8.
using TextOptions = std::vector<std::pair<std::string, nb::bytes>>;

Plan compile_model(const auto& model, const TextOptions& given) {
  CompileOptions options;
  for (const auto& [name, value] : given) set_option(options, name, {value.c_str(), value.size()});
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
             [](const path& model, const TextOptions& given) { return compile_model(model, given); });
  module.def("compile_bytes", [](const nb::bytes& model, const TextOptions& given) {
    return compile_model(std::span(static_cast<const std::byte*>(model.data()), model.size()), given);
  });
  module.def("load_plugin", load_plugin, nb::call_guard<WithoutGil>());
}

}  // namespace tilefuse::python
