#include <nanobind/stl/string_view.h>
#include <unistd.h>

#include <string>

#include "python/native/binding.h"
#include "tilefuse/error.h"
#include "tilefuse/version.h"

namespace tilefuse::python {
namespace {

const char* name_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalidModel: return "invalid_model";
    case ErrorKind::kUnsupported: return "unsupported";
    case ErrorKind::kInvalidPlan: return "invalid_plan";
    case ErrorKind::kInvalidArgument: return "invalid_argument";
    case ErrorKind::kIo: return "io";
    case ErrorKind::kOutOfMemory: return "out_of_memory";
    case ErrorKind::kRankFailure: return "rank_failure";
    case ErrorKind::kDevice: return "device";
    case ErrorKind::kInternal: break;
  }
  return "internal";
}

void translate(const std::exception_ptr& thrown, void* python_class) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetObject(static_cast<PyObject*>(python_class),
                    nb::make_tuple(name_of(error.kind()), to_str(error.what())).ptr());
  }
}

}  // namespace

nb::str to_str(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace");
  if (!decoded) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

void refuse_option(const char* name, nb::handle value, const char* expected) {
  const nb::str brief(nb::module_::import_("reprlib").attr("repr")(value));
  throw Error(ErrorKind::kInvalidArgument,
              std::string(name) + " is " + brief.c_str() + ", but must be " + expected);
}

void WithoutGil::check_signals() {
  WithoutGil* const self = innermost_;
  if (!self) return;
  self->take_back();
  std::exception_ptr raised;
  if (PyErr_CheckSignals() != 0) raised = std::make_exception_ptr(nb::python_error());
  self->state_ = PyEval_SaveThread();
  if (raised) std::rethrow_exception(raised);
}

void WithoutGil::take_back() noexcept {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // A Python that is exiting unwinds its daemon threads here, which from a destructor would abort.
    while (true) pause();
  }
}

}  // namespace tilefuse::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace tilefuse::python;
  // Objects that a daemon thread holds at exit are no leak to tell the user about.
  nb::set_leak_warnings(false);
  nb::object error = nb::module_::import_("tilefuse._error").attr("Error");
  nb::register_exception_translator(translate, error.release().ptr());

  module.attr("version") = tilefuse::version();
  module.attr("newest_opset") = tilefuse::newest_opset();
  module.attr("sequence_index_width") = tilefuse::kSequenceIndexWidth;
  module.attr("first_unknown_string") = tilefuse::kFirstUnknownString;
  nb::list types;
  for (const tilefuse::ElementType type : tilefuse::element_types())
    types.append(nb::make_tuple(static_cast<int>(type), tilefuse::name_of(type), bits_of(type)));
  module.attr("element_types") = types;
  module.def("is_target_usable", tilefuse::is_target_usable, nb::call_guard<WithoutGil>());
  bind_plan(module);
  bind_session(module);
  bind_communicator(module);
  bind_generator(module);
  bind_gpu_memory(module);
}
