// Each op is a graph of one node in cuDNN's backend API, where everything is a descriptor: it is given its
// attributes, and then finalized.
#include "backend/cuda/driver/dnn.h"

#if __has_include(<cudnn.h>)
#include <cudnn.h>
#endif

// The first with attention as one op.
#define LEAST_CUDNN_VERSION 91300

#if defined(CUDNN_VERSION) && CUDNN_VERSION >= LEAST_CUDNN_VERSION

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include "backend/cuda/driver/shared_library.h"

namespace tilefuse::cuda {
namespace {

struct Library : SharedLibrary {
  Library() : SharedLibrary(fmt::format("libcudnn.so.{}", CUDNN_MAJOR)) {}

  LIBRARY_FUNCTION(cudnnBackendCreateDescriptor);
  LIBRARY_FUNCTION(cudnnBackendDestroyDescriptor);
  LIBRARY_FUNCTION(cudnnBackendExecute);
  LIBRARY_FUNCTION(cudnnBackendFinalize);
  LIBRARY_FUNCTION(cudnnBackendGetAttribute);
  LIBRARY_FUNCTION(cudnnBackendSetAttribute);
  LIBRARY_FUNCTION(cudnnCreate);
  LIBRARY_FUNCTION(cudnnDestroy);
  LIBRARY_FUNCTION(cudnnGetErrorString);
  LIBRARY_FUNCTION(cudnnGetVersion);
  LIBRARY_FUNCTION(cudnnSetStream);
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

bool has_library() {
  try {
    return library().cudnnGetVersion() >= LEAST_CUDNN_VERSION;
  } catch (const Error&) {
    return false;
  }
}

void check(cudnnStatus_t status, std::string_view action) {
  if (status != CUDNN_STATUS_SUCCESS)
    fail(ErrorKind::kDevice, "cuDNN cannot {}: {}", action, library().cudnnGetErrorString(status));
}

class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t handle = nullptr;
    check(library().cudnnBackendCreateDescriptor(type, &handle), "make a descriptor");
    handle_ = {handle, library().cudnnBackendDestroyDescriptor};
  }

  cudnnBackendDescriptor_t get() const { return handle_.get(); }

  template <class T>
  Descriptor& set_all(Name name, Type type, std::span<const T> values) {
    check(library().cudnnBackendSetAttribute(get(), name, type, std::ssize(values),
                                             static_cast<const void*>(values.data())),
          "take an attribute");
    return *this;
  }
  Descriptor& set(Name name, Type type, const auto& value) {
    return set_all(name, type, std::span(&value, 1));
  }
  Descriptor& set(Name name, int64_t value) { return set(name, CUDNN_TYPE_INT64, value); }
  Descriptor& set(Name name, const ir::Extents& values) {
    return set_all<int64_t>(name, CUDNN_TYPE_INT64, values);
  }
  Descriptor& set(Name name, const Descriptor& part) {
    parts_.push_back(part);
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
  }

  // Whether the library supports what it describes. Nothing that has an unsupported part is.
  bool finalize() {
    is_final_ = std::ranges::all_of(parts_, &Descriptor::is_final_) &&
                library().cudnnBackendFinalize(get()) == CUDNN_STATUS_SUCCESS;
    return is_final_;
  }

  // Gives the part of `values` that it has filled.
  template <class T, size_t kCount>
  std::span<T> read(Name name, Type type, std::array<T, kCount>& values) const {
    int64_t count = 0;
    check(library().cudnnBackendGetAttribute(get(), name, type, kCount, &count,
                                             static_cast<void*>(values.data())),
          "tell an attribute");
    return std::span<T>(values).first(std::min<size_t>(count, kCount));
  }

  // Up to kMost descriptors of this type, which the library fills in and finalizes.
  template <size_t kMost>
  std::vector<Descriptor> read_descriptors(Name name, cudnnBackendDescriptorType_t type) const {
    std::vector<Descriptor> found;
    std::array<cudnnBackendDescriptor_t, kMost> handles;
    for (cudnnBackendDescriptor_t& handle : handles) handle = found.emplace_back(type).get();
    found.erase(found.begin() + std::ssize(read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles)), found.end());
    for (Descriptor& descriptor : found) {
      descriptor.parts_.push_back(*this);
      descriptor.is_final_ = true;
    }
    return found;
  }

 private:
  std::vector<Descriptor> parts_;  // Those that it refers to, which must outlive it.
  std::shared_ptr<void> handle_;
  bool is_final_ = false;
};

// The tensors of one op. The id of each is its position, counted from 1.
class Operands {
 public:
  // One that is passed by value lies in the host's memory.
  Descriptor add(const ir::TensorView& view, bool is_by_value = false) {
    addresses.push_back(view.data);
    const cudnnDataType_t type = view.type == ElementType::kFloat32   ? CUDNN_DATA_FLOAT
                                 : view.type == ElementType::kFloat16 ? CUDNN_DATA_HALF
                                                                      : CUDNN_DATA_BFLOAT16;
    Descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    tensor.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, std::ssize(addresses))
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, view.shape)
        .set(CUDNN_ATTR_TENSOR_STRIDES, view.strides)
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, kDnnAlignment)
        .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, is_by_value)
        .finalize();
    key += fmt::format("{} {} {} ", view.type, view.shape, view.strides);
    return tensor;
  }

  std::vector<void*> addresses;
  std::string key;  // All that the choice of an engine depends on.
};

// Transforms would spread a NaN to its neighbours, and a tensor core rounds float32 to TensorFloat-32.
bool keeps_precision(const Descriptor& configuration, ElementType type) {
  const Descriptor engine =
      configuration.read_descriptors<1>(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR).at(0);
  std::array<cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_TYPE_COUNT> notes{};
  return std::ranges::all_of(
      engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, notes),
      [&](cudnnBackendNumericalNote_t note) {
        return note == CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP ||
               (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && type != ElementType::kFloat32);
      });
}

}  // namespace

class Dnn::Handle {
 public:
  Handle() { check(library().cudnnCreate(&handle_), "start"); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    plans_.clear();
    library().cudnnDestroy(handle_);
  }

  // The operation has all its attributes.
  Call prepare(Descriptor operation, const Operands& operands, ElementType type, const Stream& stream,
               const Scratch& scratch) {
    constexpr size_t kMostPlans = 4096;
    if (plans_.size() >= kMostPlans) plans_.clear();
    if (!plans_.contains(operands.key)) plans_.emplace(operands.key, choose_plan(operation, type));
    const std::optional<Descriptor>& plan = plans_.at(operands.key);
    if (!plan) return {};

    std::array<int64_t, 1> workspace_bytes{};
    plan->read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, workspace_bytes);
    ir::Extents ids = ir::Extents::zeros(operands.addresses.size());
    std::ranges::iota(ids, 1);
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
        .set_all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, operands.addresses)
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, scratch(workspace_bytes[0]));
    if (!pack.finalize()) fail(ErrorKind::kDevice, "cuDNN cannot take the tensors of a step");
    return [handle = handle_, plan = *plan, pack, &stream] {
      check(library().cudnnSetStream(handle, static_cast<cudaStream_t>(stream.handle())), "take a stream");
      check(library().cudnnBackendExecute(handle, plan.get(), pack.get()), "run a step");
    };
  }

 private:
  // The heuristics rank engines, of which some then turn out not to support the op.
  std::optional<Descriptor> choose_plan(Descriptor& operation, ElementType type) const {
    constexpr size_t kMostEngines = 64;
    if (!operation.finalize()) return std::nullopt;
    Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_);
    if (!graph.finalize()) return std::nullopt;
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
      heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
          .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
      if (!heuristics.finalize()) continue;
      for (const Descriptor& configuration : heuristics.read_descriptors<kMostEngines>(
               CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)) {
        if (!keeps_precision(configuration, type)) continue;
        Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
        plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_)
            .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
        if (plan.finalize()) return plan;
      }
    }
    return std::nullopt;
  }

  cudnnHandle_t handle_ = nullptr;
  // Making one may compile a kernel, and a model repeats its layers.
  std::map<std::string, std::optional<Descriptor>> plans_;
};

Dnn::Dnn() : handle_(has_library() ? std::make_shared<Handle>() : nullptr) {}

Dnn::Call Dnn::prepare(const DnnConvolution& convolution, const Stream& stream, const Scratch& scratch) {
  if (!handle_) return {};
  const auto& [x, weights, y, before, after, strides, dilations] = convolution;
  Descriptor window(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  window.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, std::ssize(strides))
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, before)
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, after)
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, strides)
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, dilations)
      .finalize();
  Operands operands{.key = fmt::format("{} {} {} {} ", before, after, strides, dilations)};
  Descriptor operation(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, operands.add(x))
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, operands.add(weights))
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, operands.add(y))
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, window)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.0F)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0F);
  return handle_->prepare(operation, operands, x.type, stream, scratch);
}

Dnn::Call Dnn::prepare(const DnnAttention& attention, const Stream& stream, const Scratch& scratch) {
  if (!handle_) return {};
  // The library reads it at each launch.
  const auto scale = std::make_shared<Floats>(Floats{attention.scale});
  Operands operands;
  Descriptor operation(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, operands.add(attention.queries))
      .set(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, operands.add(attention.keys))
      .set(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, operands.add(attention.values))
      .set(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, operands.add(attention.output))
      .set(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC,
           operands.add(ir::TensorView::dense(ElementType::kFloat32, {1, 1, 1, 1}, scale.get()),
                        /*is_by_value=*/true));
  const Call call = handle_->prepare(operation, operands, attention.queries.type, stream, scratch);
  return call ? [call, scale] { call(); } : Call();
}

}  // namespace tilefuse::cuda

#else

// A build without cuDNN's headers acts as if the library were missing.
namespace tilefuse::cuda {

Dnn::Dnn() = default;
Dnn::Call Dnn::prepare(const DnnConvolution&, const Stream&, const Scratch&) { return {}; }
Dnn::Call Dnn::prepare(const DnnAttention&, const Stream&, const Scratch&) { return {}; }

}  // namespace tilefuse::cuda

#endif
