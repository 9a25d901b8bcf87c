#include "tilefuse/session.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/native/binding.h"
#include "tilefuse/gpu_memory.h"
#include "tilefuse/jit.h"

namespace tilefuse::python {
namespace {

// Holds an array's memory in place. It asks for no format, since ml_dtypes' types have none.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  Tensor borrow(nb::handle array, ElementType type) {
    if (PyObject_GetBuffer(array.ptr(), &view_, PyBUF_C_CONTIGUOUS) != 0) throw nb::python_error();
    return Tensor::borrow(type, {view_.shape, view_.shape + view_.ndim}, view_.buf);
  }

 private:
  Py_buffer view_{};
};

// There is a dense array or a Tensor of the right type for each input. Calls `run` with them, without the
// GIL.
std::vector<Tensor> run_on(std::span<const TensorInfo> wanted, const nb::list& arrays, const auto& run) {
  std::vector<Buffer> buffers(wanted.size());
  std::vector<Tensor> inputs;
  inputs.reserve(buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const nb::object array = arrays[i];
    inputs.push_back(nb::isinstance<Tensor>(array) ? nb::cast<Tensor>(array)
                                                   : buffers[i].borrow(array, wanted[i].type));
  }
  const WithoutGil without_gil;
  return run(inputs);
}

SessionOptions session_options(const nb::kwargs& given) {
  SessionOptions options;
  read_option(given, "threads", kInt32, options.threads);
  read_option(given, "seed", "an integer from 0 to 2**64 - 1", options.seed);
  return options;
}

struct PlanSession {
  Plan plan;
  Session session;

  std::vector<Tensor> run(const nb::list& arrays) {
    return run_on(plan.inputs(), arrays, [&](std::span<const Tensor> inputs) { return session.run(inputs); });
  }

  std::vector<Tensor> run_to_gpu(const nb::list& arrays, const GpuMemory& gpu) {
    return run_on(plan.inputs(), arrays, [&](std::span<const Tensor> inputs) {
      std::vector<Tensor> outputs;
      session.run_allocating(inputs, [&](size_t output, std::span<const int64_t> shape) {
        return outputs.emplace_back(gpu.allocate(plan.outputs()[output].type, {shape.begin(), shape.end()}))
            .bytes()
            .data();
      });
      return outputs;
    });
  }
};

void make_session(PlanSession* self, const Plan& plan, const nb::kwargs& given) {
  const SessionOptions options = session_options(given);
  const WithoutGil without_gil;
  new (self) PlanSession{plan, Session(plan, options)};
}

void make_jit(JitSession* self, nb::handle model, const TextOptions& texts, const Dims& optional_dims,
              const NamedArrays& initializers, const std::vector<NamedArrays>& samples,
              const nb::kwargs& given) {
  CompileOptions compiling = with_text_options({}, texts);
  compiling.model.optional_dims = optional_dims;
  compiling.model.initializers = copies_of(initializers);
  add_samples(compiling, samples);
  const SessionOptions running = session_options(given);
  const auto make = [&](const auto& source) {
    const WithoutGil without_gil;
    new (self) JitSession(source, compiling, running);
  };
  if (nb::bytes bytes; nb::try_cast(model, bytes))
    return make(std::span(static_cast<const std::byte*>(bytes.data()), bytes.size()));
  make(nb::cast<std::filesystem::path>(model));
}

void bind_jit(nb::module_& module) {
  nb::class_<JitSession>(module, "JitSession")
      .def("__init__", make_jit)
      .def("with_options",
           [](const JitSession& session, const TextOptions& texts) {
             const CompileOptions options = with_text_options(session.options(), texts);
             const WithoutGil without_gil;
             return session.with_options(options);
           })
      .def("model",
           [](const JitSession& session) {
             return describe([&] {
               const WithoutGil without_gil;
               return session.model();
             }());
           })
      .def("pools",
           [](const JitSession& session) {
             nb::list names;
             for (const TensorInfo& input : session.inputs()) {
               if (input.is_updated) names.append(to_str(input.name));
             }
             return names;
           })
      .def("compilations", &JitSession::compilations)
      .def("run", [](JitSession& session, const nb::list& arrays) {
        return run_on(session.inputs(), arrays,
                      [&](std::span<const Tensor> inputs) { return session.run(inputs); });
      });
}

int export_bytes(PyObject* self, Py_buffer* view, int flags) {
  const std::span<std::byte> bytes = nb::inst_ptr<Tensor>(self)->bytes();
  return PyBuffer_FillInfo(view, self, bytes.data(), std::ssize(bytes), /*readonly=*/0, flags);
}

// NumPy's from_dlpack refuses bfloat16 and the 8-bit floats. This gives the type's code and an array of
// unsigned integers over the same memory, or None if no such array exists.
nb::object view_dlpack(nb::handle capsule) {
  using Source = nb::ndarray<nb::ro, nb::device::cpu>;
  Source source;
  if (!nb::try_cast(capsule, source, /*convert=*/false)) return nb::none();
  const auto [code, bits, lanes] = source.dtype();
  if (lanes != 1 || bits < 8 || bits > 64) return nb::none();

  const std::vector<size_t> shape(source.shape_ptr(), source.shape_ptr() + source.ndim());
  const nb::capsule owner(new Source(source), [](void* held) noexcept { delete static_cast<Source*>(held); });
  const nb::dlpack::dtype unsigned_type{static_cast<uint8_t>(nb::dlpack::dtype_code::UInt), bits, 1};
  return nb::make_tuple(code, nb::ndarray<nb::numpy, nb::ro>(source.data(), shape.size(), shape.data(), owner,
                                                             source.stride_ptr(), unsigned_type));
}

}  // namespace

std::map<std::string, Tensor> copies_of(const NamedArrays& arrays) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, number, array] : arrays) {
    const auto type = static_cast<ElementType>(number);
    tensors.emplace(name, Buffer().borrow(array, type).cast(type));
  }
  return tensors;
}

void add_samples(CompileOptions& options, const std::vector<NamedArrays>& samples) {
  for (const NamedArrays& sample : samples) options.quantize.calibration.push_back(copies_of(sample));
}

void bind_session(nb::module_& module) {
  static const PyType_Slot kSlots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_bytes)}, {}};
  nb::class_<Tensor>(module, "Tensor", nb::type_slots(kSlots)).def("shape", &Tensor::shape);
  nb::class_<PlanSession>(module, "Session")
      .def("__init__", make_session)
      .def("run", &PlanSession::run)
      .def("run_to_gpu", &PlanSession::run_to_gpu);
  bind_jit(module);
  module.def("view_dlpack", view_dlpack);
}

}  // namespace tilefuse::python
