#pragma once

#include <dlfcn.h>

#include <string>

#include "support/error.h"

namespace tilefuse::cuda {

// One of NVIDIA's large libraries. It is opened when a step first needs it, so compiling needs none.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW)) {
    if (!handle_)
      fail(ErrorKind::kDevice, "the plan needs {}, which is not on the library path: {}", name, dlerror());
  }

  template <class Pointer>
  Pointer find(const char* name) const {
    void* function = dlsym(handle_, name);
    if (!function) fail(ErrorKind::kDevice, "one of CUDA's libraries is too old: {}", dlerror());
    return reinterpret_cast<Pointer>(function);
  }

 private:
  void* handle_;
};

// A member of a class that derives from it, with the name and the type that the library's header declares.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define LIBRARY_FUNCTION(name) decltype(&::name) name = find<decltype(&::name)>(#name)

}  // namespace tilefuse::cuda
