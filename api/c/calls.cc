#include "api/c/calls.h"

#include "ir/extents.h"
#include "tilefuse/operator.h"
#include "tilefuse/version.h"

namespace tilefuse::api {
namespace {

// Holding the exception takes no memory, which may be what has run out.
thread_local std::exception_ptr last_failure;
thread_local const char* last_message = "";

tilefuse_status status_for(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalidModel: return TILEFUSE_INVALID_MODEL;
    case ErrorKind::kUnsupported: return TILEFUSE_UNSUPPORTED;
    case ErrorKind::kInvalidPlan: return TILEFUSE_INVALID_PLAN;
    case ErrorKind::kInvalidArgument: return TILEFUSE_INVALID_ARGUMENT;
    case ErrorKind::kIo: return TILEFUSE_IO;
    case ErrorKind::kOutOfMemory: return TILEFUSE_OUT_OF_MEMORY;
    case ErrorKind::kRankFailure: return TILEFUSE_RANK_FAILURE;
    case ErrorKind::kDevice: return TILEFUSE_DEVICE;
    case ErrorKind::kInternal: break;
  }
  return TILEFUSE_INTERNAL;
}

tilefuse_status noted(tilefuse_status status, const char* message) {
  last_failure = std::current_exception();
  last_message = message;
  return status;
}

}  // namespace

tilefuse_status status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return noted(status_for(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return noted(TILEFUSE_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return noted(TILEFUSE_INTERNAL, error.what());
  } catch (...) {
    return noted(TILEFUSE_INTERNAL, "an unknown exception");
  }
}

std::vector<Tensor> borrow(const tilefuse_tensor* first, size_t count, std::string_view role) {
  std::vector<Tensor> tensors;
  for (const auto& [type, rank, shape, data] : array_of(first, count, "the tensors")) {
    with_context([&] { return fmt::format("{} {}", role, tensors.size()); },
                 [&] {
                   const ir::Extents sizes(array_of(shape, rank, "its shape"));
                   tensors.push_back(Tensor::borrow(ElementType{type}, {sizes.begin(), sizes.end()}, data));
                 });
  }
  return tensors;
}

}  // namespace tilefuse::api

using namespace tilefuse::api;

const char* tilefuse_last_error() { return last_message; }
const char* tilefuse_version() { return TILEFUSE_VERSION; }

tilefuse_status tilefuse_load_plugin(const char* path) {
  return status_of([&] { tilefuse::load_plugin(not_null(path, "the path")); });
}
