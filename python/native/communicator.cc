#include "tilefuse/communicator.h"

#include <nanobind/stl/string_view.h>

#include "python/native/binding.h"

namespace tilefuse::python {
namespace {

nb::list all_gather(const Communicator& self, const nb::bytes& own) {
  const std::string_view bytes(own.c_str(), own.size());
  nb::list all;
  for (const std::string& one : without_gil([&] { return self.all_gather(bytes); }))
    all.append(nb::bytes(one.data(), one.size()));
  return all;
}

}  // namespace

void bind_communicator(nb::module_& module) {
  const nb::call_guard<WithoutGil> released;
  nb::class_<Communicator>(module, "Communicator")
      .def_static("is_under_launcher", &Communicator::is_under_launcher)
      .def_static(
          "for_mpi", [](double timeout_seconds) { return Communicator::for_mpi({timeout_seconds}); },
          released)
      .def("rank", &Communicator::rank)
      .def("size", &Communicator::size)
      .def("all_gather", all_gather)
      .def("abort", [](const Communicator& self, std::string_view cause) { self.abort(cause); }, released);
}

}  // namespace tilefuse::python
