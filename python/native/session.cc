#include "tilefuse/session.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "python/native/binding.h"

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

class ArraySession {
 public:
  ArraySession(const Plan& plan, const SessionOptions& options) : plan_(plan), session_(plan, options) {}

  // There is a dense array of the right type for each of the plan's inputs.
  std::vector<Tensor> run(const nb::list& arrays) {
    std::vector<Buffer> buffers(plan_.inputs().size());
    std::vector<Tensor> inputs;
    inputs.reserve(buffers.size());
    for (size_t i = 0; i < buffers.size(); ++i)
      inputs.push_back(buffers[i].borrow(arrays[i], plan_.inputs()[i].type));
    const WithoutGil without_gil;
    return session_.run(inputs);
  }

 private:
  Plan plan_;
  Session session_;
};

void make_session(ArraySession* self, const Plan& plan, const nb::kwargs& given) {
  SessionOptions options;
  read_option(given, "threads", kInt32, options.threads);
  read_option(given, "seed", "an integer from 0 to 2**64 - 1", options.seed);
  const WithoutGil without_gil;
  new (self) ArraySession(plan, options);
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

void bind_session(nb::module_& module) {
  static const PyType_Slot kSlots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_bytes)}, {}};
  nb::class_<Tensor>(module, "Tensor", nb::type_slots(kSlots)).def("shape", &Tensor::shape);
  nb::class_<ArraySession>(module, "Session").def("__init__", make_session).def("run", &ArraySession::run);
  module.def("view_dlpack", view_dlpack);
}

}  // namespace tilefuse::python
