#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>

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

nb::list describe(const std::vector<ValueInfo>& values) {
  constexpr std::array kKinds{"tensor", "sequence", "maps"};
  const auto axes_of = [](const std::vector<Dim>& shape) {
    nb::list axes;
    for (const Dim& axis : shape) {
      const auto* size = std::get_if<int64_t>(&axis);
      const auto* name = std::get_if<std::string>(&axis);
      axes.append(size ? nb::cast(*size) : name ? to_str(*name) : nb::none());
    }
    return axes;
  };
  nb::list described;
  for (const ValueInfo& value : values) {
    nb::dict fields;
    fields["name"] = to_str(value.name);
    fields["kind"] = kKinds[static_cast<size_t>(value.kind)];
    fields["is_optional"] = value.is_optional;
    fields["dtype"] = to_str(name_of(value.type));
    fields["bits"] = bits_of(value.type);
    fields["is_text"] = value.is_text;
    fields["shape"] = value.shape ? axes_of(*value.shape) : nb::none();
    fields["keys"] = value.keys;
    fields["has_text_keys"] = value.has_text_keys;
    described.append(fields);
  }
  return described;
}

// The arguments of tilefuse.Divergence, or None.
nb::object describe(const std::optional<Divergence>& divergence) {
  if (!divergence) return nb::none();
  const auto& [rows, relative_error, cosine, agreement, predictions] = *divergence;
  if (!predictions) return nb::make_tuple(rows, relative_error, cosine, agreement);
  return nb::make_tuple(rows, relative_error, cosine, agreement, predictions->kl, predictions->perplexity,
                        predictions->original_perplexity);
}

template <class Model>
Plan compile_model(const Model& model, const TextOptions& given, const std::vector<NamedArrays>& samples,
                   nb::handle progress) {
  CompileOptions options = with_text_options({}, given);
  add_samples(options, samples);
  if (!progress.is_none()) {
    options.on_progress = [progress](std::string_view stage, double fraction) {
      WithoutGil::check_signals();
      const nb::gil_scoped_acquire with_gil;
      progress(to_str(stage), fraction);
    };
  }
  const WithoutGil without_gil;
  return compile(model, options);
}

nb::object compare_with(const path& model, const Plan& plan, const TextOptions& given,
                        const std::vector<NamedArrays>& samples) {
  CompileOptions options = with_text_options({}, given);
  add_samples(options, samples);
  return describe(without_gil(
      [&] { return compare(model, plan, options.quantize.calibration, options.model).divergence; }));
}

nb::dict files_of(const Plan& plan) {
  nb::dict files;
  for (const auto& [name, bytes] : plan.model().files)
    files[to_str(name)] = nb::bytes(bytes.data(), bytes.size());
  return files;
}

// None if it is no decoder's.
nb::object unpaged_reason(const Plan& plan) {
  const std::optional<DecoderInfo>& decoder = plan.model().decoder;
  return decoder ? to_str(decoder->unpaged_reason) : nb::object(nb::none());
}

}  // namespace

nb::dict describe(const ModelInfo& model) {
  nb::dict metadata;
  for (const auto& [key, value] : model.metadata) metadata[to_str(key)] = to_str(value);
  nb::list strings;
  for (const std::string& text : model.strings) strings.append(to_str(text));
  nb::dict fields;
  fields["producer_name"] = to_str(model.producer_name);
  fields["graph_name"] = to_str(model.graph_name);
  fields["domain"] = to_str(model.domain);
  fields["description"] = to_str(model.description);
  fields["graph_description"] = to_str(model.graph_description);
  fields["version"] = model.version ? nb::cast(*model.version) : nb::none();
  fields["metadata"] = metadata;
  fields["inputs"] = describe(model.inputs);
  fields["outputs"] = describe(model.outputs);
  fields["overridable"] = describe(model.overridable);
  fields["strings"] = strings;
  return fields;
}

CompileOptions with_text_options(CompileOptions options, const TextOptions& given) {
  for (const auto& [name, value] : given) set_option(options, name, {value.c_str(), value.size()});
  options.on_progress = [](std::string_view, double) { WithoutGil::check_signals(); };
  return options;
}

void bind_plan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_static(
          "load", [](const path& file, bool verify_weights) { return Plan::load(file, {verify_weights}); },
          nb::call_guard<WithoutGil>())
      .def_static("is_plan_file", &Plan::is_plan_file)
      .def("save", &Plan::save, nb::call_guard<WithoutGil>())
      .def("inputs", [](const Plan& plan) { return describe(plan.inputs()); })
      .def("outputs", [](const Plan& plan) { return describe(plan.outputs()); })
      .def("model", [](const Plan& plan) { return python::describe(plan.model()); })
      .def("divergence", [](const Plan& plan) { return describe(plan.model().quantization.divergence); })
      .def("files", files_of)
      .def("unpaged_reason", unpaged_reason)
      .def("target", &Plan::target)
      .def("ranks", &Plan::ranks);
  module.def("compile_file", compile_model<path>, nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none() = nb::none());
  module.def(
      "compile_bytes",
      [](const nb::bytes& model, const TextOptions& given, const std::vector<NamedArrays>& samples,
         nb::handle progress) {
        return compile_model(std::span(static_cast<const std::byte*>(model.data()), model.size()), given,
                             samples, progress);
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none() = nb::none());
  module.def("compare", compare_with);
  module.def("load_plugin", load_plugin, nb::call_guard<WithoutGil>());
}

}  // namespace tilefuse::python
