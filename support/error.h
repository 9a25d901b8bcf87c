#pragma once

#include <fmt/format.h>

#include <string>
#include <type_traits>

#include "tilefuse/error.h"

namespace tilefuse {

[[noreturn]] void throw_error(ErrorKind kind, fmt::string_view format, fmt::format_args arguments);

template <class... Arguments>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw_error(kind, format.get(), fmt::make_format_args(arguments...));
}

// Runs `body`, and puts `context` before the message of any error. A context that costs something to
// build can be a function, which is called only on failure.
template <class Context, class Body>
decltype(auto) with_context(const Context& context, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    if constexpr (std::is_invocable_v<Context>) {
      fail(error.kind(), "{}: {}", context(), error.what());
    } else {
      fail(error.kind(), "{}: {}", context, error.what());
    }
  }
}

}  // namespace tilefuse
