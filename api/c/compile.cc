#include "tilefuse/compile.h"

#include "api/c/calls.h"

using namespace tilefuse;
using namespace tilefuse::api;

namespace {

void compile_into(const auto& model, const tilefuse_option* given, tilefuse_plan** plan) {
  CompileOptions options;
  for_each_option(given, [&](const char* name, const char* value) { set_option(options, name, value); });
  not_null(plan, "the result");
  *plan = new_handle(compile(model, options));
}

}  // namespace

tilefuse_status tilefuse_compile_file(const char* path, const tilefuse_option* options,
                                      tilefuse_plan** plan) {
  return status_of([&] { compile_into(std::filesystem::path(not_null(path, "the path")), options, plan); });
}

tilefuse_status tilefuse_compile_bytes(const void* model, size_t size, const tilefuse_option* options,
                                       tilefuse_plan** plan) {
  return status_of([&] {
    compile_into(array_of(static_cast<const std::byte*>(model), size, "the model"), options, plan);
  });
}
