#include "backend/cuda/driver/nccl.h"

#include <nccl.h>

#include "backend/cuda/driver/shared_library.h"

namespace tilefuse::cuda {
namespace {

struct Library : SharedLibrary {
  Library() : SharedLibrary(fmt::format("libnccl.so.{}", NCCL_MAJOR)) {}

  LIBRARY_FUNCTION(ncclCommAbort);
  LIBRARY_FUNCTION(ncclCommDestroy);
  LIBRARY_FUNCTION(ncclCommGetAsyncError);
  LIBRARY_FUNCTION(ncclCommInitRank);
  LIBRARY_FUNCTION(ncclGetErrorString);
  LIBRARY_FUNCTION(ncclGetLastError);
  LIBRARY_FUNCTION(ncclGetUniqueId);
  LIBRARY_FUNCTION(ncclGroupEnd);
  LIBRARY_FUNCTION(ncclGroupStart);
  LIBRARY_FUNCTION(ncclRecv);
  LIBRARY_FUNCTION(ncclSend);
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

void expect(ncclResult_t status, std::string_view action) {
  if (status == ncclSuccess) return;
  fail(ErrorKind::kDevice, "NCCL cannot {}: {}. {}", action, library().ncclGetErrorString(status),
       library().ncclGetLastError(nullptr));
}

ncclComm_t native(void* handle) { return static_cast<ncclComm_t>(handle); }

}  // namespace

std::string Nccl::make_id() {
  ncclUniqueId id{};
  expect(library().ncclGetUniqueId(&id), "make an id");
  return {id.internal, sizeof id.internal};
}

Nccl::Nccl(const std::string& id, const runtime::World& world) {
  ncclUniqueId unique{};
  id.copy(unique.internal, sizeof unique.internal);
  ncclComm_t communicator = nullptr;
  expect(library().ncclCommInitRank(&communicator, world.size, unique, world.rank), "connect the ranks");
  handle_ = {communicator, [](void* handle) { library().ncclCommAbort(native(handle)); }};
}

void Nccl::exchange(std::span<const runtime::Transfer> transfers, const Stream& stream) const {
  const Library& nccl = library();
  auto* const queue = static_cast<cudaStream_t>(stream.handle());
  expect(nccl.ncclGroupStart(), "start an exchange");
  // The group must be closed whatever fails in it.
  ncclResult_t status = ncclSuccess;
  for (int peer = 0; peer < std::ssize(transfers); ++peer) {
    const auto [out, in] = transfers[peer];
    if (status == ncclSuccess && !out.empty())
      status = nccl.ncclSend(out.data(), out.size(), ncclUint8, peer, native(handle_.get()), queue);
    if (status == ncclSuccess && !in.empty())
      status = nccl.ncclRecv(in.data(), in.size(), ncclUint8, peer, native(handle_.get()), queue);
  }
  const ncclResult_t ending = nccl.ncclGroupEnd();
  expect(status == ncclSuccess ? ending : status, "exchange");
}

void Nccl::check() const {
  ncclResult_t status = ncclSuccess;
  expect(library().ncclCommGetAsyncError(native(handle_.get()), &status), "tell its state");
  if (status != ncclInProgress) expect(status, "finish an exchange");
}

void Nccl::close() { expect(library().ncclCommDestroy(native(handle_.release())), "disconnect"); }

}  // namespace tilefuse::cuda
