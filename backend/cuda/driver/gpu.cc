#include "backend/cuda/driver/gpu.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "support/error.h"

namespace tilefuse::cuda {
namespace {

constexpr int kLeastCapability = 80;

void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::kOutOfMemory : ErrorKind::kDevice,
       "CUDA cannot {}: {} ({})", action, cudaGetErrorString(status), cudaGetErrorName(status));
}

// A release fails only once the context has, which has been reported, or as the process exits.
template <class T>
std::shared_ptr<void> owned(T* handle, cudaError_t (*release)(T*)) {
  return {handle, release};
}

template <class Pointer>
Pointer driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, CUDART_VERSION / 1000 * 1000, cudaEnableDefault,
                                         nullptr),
        "reach its driver");
  if (!function) fail(ErrorKind::kDevice, "the NVIDIA driver lacks {}", name);
  return reinterpret_cast<Pointer>(function);
}

int count_gpus() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "ask for its driver");
  if (driver == 0) fail(ErrorKind::kDevice, "the plan is for CUDA, but no NVIDIA driver is installed");
  if (driver / 1000 < CUDART_VERSION / 1000) {
    fail(ErrorKind::kDevice, "the plan needs a driver for CUDA {}, but the one installed is for {}.{}",
         CUDART_VERSION / 1000, driver / 1000, driver % 1000 / 10);
  }
  int count = 0;
  check(cudaGetDeviceCount(&count), "find a GPU for the plan");
  if (count == 0) check(cudaErrorNoDevice, "find a GPU for the plan");
  return count;
}

cudaStream_t native(const Stream& stream) { return static_cast<cudaStream_t>(stream.handle()); }
cudaEvent_t native(const std::shared_ptr<void>& event) { return static_cast<cudaEvent_t>(event.get()); }

}  // namespace

// By way of the driver, since the runtime would tell a thread that has no context of GPU 0, and make one
// there.
Gpu::Scope::Scope(const Gpu& gpu) {
  static const auto get_context = driver_function<decltype(&cuCtxGetCurrent)>("cuCtxGetCurrent");
  static const auto set_context = driver_function<decltype(&cuCtxSetCurrent)>("cuCtxSetCurrent");
  CUcontext previous = nullptr;
  check(static_cast<cudaError_t>(get_context(&previous)), "tell its context");
  previous_ = {previous, [](void* context) { set_context(static_cast<CUcontext>(context)); }};
  check(cudaSetDevice(gpu.ordinal), "use the GPU");
}

Gpu Gpu::for_rank(int rank) {
  const int ordinal = rank % count_gpus();
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU");
  const int capability = 10 * properties.major + properties.minor;
  if (capability < kLeastCapability) {
    fail(ErrorKind::kDevice, "GPU {}, the {}, has compute capability {}.{}, but tilefuse needs 8.0", ordinal,
         properties.name, properties.major, properties.minor);
  }
  return {ordinal,
          properties.name,
          {properties.uuid.bytes, sizeof properties.uuid.bytes},
          capability,
          properties.multiProcessorCount,
          static_cast<int>(properties.sharedMemPerBlockOptin)};
}

Memory Gpu::allocate(int64_t bytes) const {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    fail(ErrorKind::kOutOfMemory, "cannot allocate {} bytes on GPU {}, the {}, which has {} free", bytes,
         ordinal, name, free_bytes());
  }
  check(status, "allocate memory");
  return std::static_pointer_cast<std::byte>(owned(memory, cudaFree));
}

Memory Gpu::allocate_pinned(int64_t bytes) const {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, std::max<int64_t>(bytes, 1), cudaHostAllocMapped),
        fmt::format("pin {} bytes of the host's memory", bytes));
  return std::static_pointer_cast<std::byte>(owned(memory, cudaFreeHost));
}

int64_t Gpu::free_bytes() const {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "tell its free memory");
  return static_cast<int64_t>(free);
}

std::optional<int> Gpu::holder_of(const std::byte* address) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, address), "tell where a tensor lies");
  return attributes.type == cudaMemoryTypeDevice ? std::optional(attributes.device) : std::nullopt;
}

Event::Event(bool is_timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, is_timed ? cudaEventDefault : cudaEventDisableTiming),
        "make an event");
  handle_ = owned(event, cudaEventDestroy);
}

double Event::seconds_since(const Event& earlier) const {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, native(earlier.handle_), native(handle_)), "time a step");
  return milliseconds / 1e3;
}

Stream::Stream(const Gpu& gpu, bool is_urgent) : gpu_(gpu) {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "tell its priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, is_urgent ? greatest : least),
        "make a stream");
  handle_ = owned(stream, cudaStreamDestroy);
}

void Stream::launch(const Entry& entry, const Grid& grid, const void* arguments) const {
  constexpr int kUnaskedSharedBytes = 48 << 10;
  if (grid.blocks > INT32_MAX)
    fail(ErrorKind::kUnsupported, "a step needs {} blocks, more than a GPU takes", grid.blocks);
  if (grid.shared_bytes > kUnaskedSharedBytes) {
    check(
        cudaFuncSetAttribute(entry.function, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu_.shared_bytes),
        "give a kernel its shared memory");
  }
  // See await_earlier_kernels.
  cudaLaunchAttribute early_start{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early_start.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(grid.blocks), dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
      native(*this),     &early_start,       gpu_.capability >= 90 ? 1U : 0U};
  void* only_parameter = const_cast<void*>(arguments);
  check(cudaLaunchKernelExC(&config, entry.function, &only_parameter), "launch a kernel");
}

void Stream::copy(std::byte* to, const std::byte* from, int64_t bytes) const {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(*this)), "copy a tensor");
}

void Stream::record(const Event& event) const {
  check(cudaEventRecord(native(event.handle_), native(*this)), "record an event");
}

void Stream::wait_for(const Event& event) const {
  check(cudaStreamWaitEvent(native(*this), native(event.handle_), cudaEventWaitDefault), "wait for an event");
}

Graph Stream::capture(const std::function<void()>& enqueue) const {
  // In the other modes, this would forbid allocations on other threads or in a library.
  check(cudaStreamBeginCapture(native(*this), cudaStreamCaptureModeRelaxed), "begin a capture");
  std::exception_ptr failure;
  try {
    enqueue();
  } catch (...) {
    failure = std::current_exception();  // The capture must end all the same.
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(native(*this), &graph);
  const std::shared_ptr<void> description = graph ? owned(graph, cudaGraphDestroy) : nullptr;
  if (failure) std::rethrow_exception(failure);
  check(status, "capture a run");
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, cudaGraphInstantiateFlagUseNodePriority), "make a graph");
  return owned(executable, cudaGraphExecDestroy);
}

void Stream::replay(const Graph& graph) const {
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph.get()), native(*this)), "launch a graph");
}

bool Stream::is_idle() const {
  const cudaError_t status = cudaStreamQuery(native(*this));
  if (status != cudaErrorNotReady) check(status, "finish a run");
  return status == cudaSuccess;
}

void Stream::finish() const { check(cudaStreamSynchronize(native(*this)), "finish a run"); }

}  // namespace tilefuse::cuda
