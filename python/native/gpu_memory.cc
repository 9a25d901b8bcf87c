// Tensors in a GPU's memory, to and from DLPack.
#include "tilefuse/gpu_memory.h"

#include <nanobind/ndarray.h>

#include "python/native/binding.h"

namespace tilefuse::python {
namespace {

template <class... Constraints>
nb::object try_borrow(nb::handle capsule, ElementType type) {
  using Source = nb::ndarray<nb::device::cuda, nb::c_contig, Constraints...>;
  const auto source = std::make_shared<Source>();
  if (!nb::try_cast(capsule, *source, /*convert=*/false)) return nb::none();
  const auto [code, bits, lanes] = source->dtype();
  if (lanes != 1) return nb::none();
  if (bits != bits_of(type)) return nb::make_tuple(code, bits, nb::none());
  return nb::make_tuple(code, bits,
                        Tensor::borrow(type, {source->shape_ptr(), source->shape_ptr() + source->ndim()},
                                       const_cast<void*>(static_cast<const void*>(source->data())), source));
}

// Gives the code and the bits of the array's type, and the array as a tensor of `type` if that has those
// bits. Gives None unless it is dense, and writable if it will be written.
nb::object borrow(nb::handle capsule, int type, bool is_written) {
  return (is_written ? try_borrow<> : try_borrow<nb::ro>)(capsule, static_cast<ElementType>(type));
}

// An object with __dlpack__, which keeps the tensor alive.
nb::ndarray<nb::array_api> share(const GpuMemory& gpu, nb::pointer_and_handle<Tensor> tensor, uint8_t code) {
  const std::vector<size_t> shape(tensor.p->shape().begin(), tensor.p->shape().end());
  const nb::dlpack::dtype type{code, static_cast<uint8_t>(bits_of(tensor.p->type())), 1};
  return {tensor.p->bytes().data(), shape.size(), shape.data(), tensor.h, nullptr, type,
          nb::device::cuda::value,  gpu.ordinal()};
}

Tensor download(const GpuMemory& gpu, const Tensor& tensor) {
  Tensor copy(tensor.type(), tensor.shape());
  gpu.copy(tensor, copy);
  return copy;
}

}  // namespace

void bind_gpu_memory(nb::module_& module) {
  nb::class_<GpuMemory>(module, "GpuMemory")
      .def(nb::init<>(), nb::call_guard<WithoutGil>())
      .def("ordinal", &GpuMemory::ordinal)
      .def("stream", [](const GpuMemory& gpu) { return reinterpret_cast<uintptr_t>(gpu.stream()); })
      .def("synchronize", &GpuMemory::synchronize, nb::call_guard<WithoutGil>())
      .def_static("borrow", borrow)
      .def("share", share)
      .def("download", download, nb::call_guard<WithoutGil>());
}

}  // namespace tilefuse::python
