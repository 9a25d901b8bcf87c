// What the parts of tilefuse._native share. The package's Python files are its only callers.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "tilefuse/compile.h"

namespace tilefuse::python {

namespace nb = nanobind;

void bind_plan(nb::module_& module);
void bind_session(nb::module_& module);
void bind_communicator(nb::module_& module);
void bind_generator(nb::module_& module);
void bind_gpu_memory(nb::module_& module);

// Names in a model, and so the messages that quote them, need not be UTF-8.
nb::str to_str(std::string_view text);

nb::dict describe(const ModelInfo& model);

// Names and values, as text. They are bytes, since a path or a node's name need not be UTF-8.
using TextOptions = std::vector<std::pair<std::string, nb::bytes>>;
// Each has a name, ONNX's number for its type, and a dense array.
using NamedArrays = std::vector<std::tuple<std::string, int, nb::object>>;
std::map<std::string, Tensor> copies_of(const NamedArrays& arrays);
void add_samples(CompileOptions& options, const std::vector<NamedArrays>& samples);

// Sets these in `options`, and lets Ctrl-C interrupt the compiler.
CompileOptions with_text_options(CompileOptions options, const TextOptions& given);

[[noreturn]] void refuse_option(const char* name, nb::handle value, const char* expected);

// Sets `target`, unless the option is None. nanobind's own message would not say which argument is wrong.
template <class T>
void read_option(const nb::kwargs& options, const char* name, const char* expected, T& target) {
  const nb::object value = options[name];
  if (!value.is_none() && !nb::try_cast(value, target)) refuse_option(name, value, expected);
}

inline constexpr const char* kInt32 = "an integer that fits in 32 bits";
inline constexpr const char* kInt64 = "an integer that fits in 64 bits";

// Lets other Python threads run. Mutexes are taken only inside one, so no thread waits for one with the GIL.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()), outer_(std::exchange(innermost_, this)) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    innermost_ = outer_;
    take_back();
  }

  // Throws what a signal's handler raises, such as KeyboardInterrupt. It does nothing on a thread that has
  // none of these.
  static void check_signals();

 private:
  void take_back() noexcept;

  static inline thread_local WithoutGil* innermost_ = nullptr;
  PyThreadState* state_;
  WithoutGil* outer_;
};

auto without_gil(const auto& function) {
  const WithoutGil released;
  return function();
}

}  // namespace tilefuse::python
