// What all the functions for C do: check their pointers, read their options, and let no exception out.
#pragma once

#include <span>

#include "support/text_options.h"
#include "tilefuse/c_api.h"
#include "tilefuse/plan.h"
#include "tilefuse/tensor.h"

namespace tilefuse::api {

// For a catch block. It keeps the exception's message for tilefuse_last_error.
tilefuse_status status_of_current_exception() noexcept;

tilefuse_status status_of(const auto& body) noexcept {
  try {
    body();
    return TILEFUSE_OK;
  } catch (...) {
    return status_of_current_exception();
  }
}

template <class T>
T* not_null(T* pointer, std::string_view role) {
  if (!pointer) fail(ErrorKind::kInvalidArgument, "the pointer for {} is null", role);
  return pointer;
}

template <class T>
std::span<T> array_of(T* first, size_t count, std::string_view role) {
  return {count == 0 ? first : not_null(first, role), count};
}

// Gives the caller an array that belongs to a handle.
template <class T>
struct ArrayResult {
  ArrayResult(const T** array, size_t* size)
      : first(not_null(array, "the result")), count(not_null(size, "the count")) {}

  void set(const std::vector<T>& elements) const {
    *first = elements.data();
    *count = elements.size();
  }

  const T** first;
  size_t* count;
};

void for_each_option(const tilefuse_option* options, const auto& take) {
  for (; options && options->name; ++options)
    take(options->name, not_null(options->value, "an option's value"));
}

inline void read_options(const tilefuse_option* options, const Setters& setters) {
  for_each_option(options, [&](const char* name, const char* value) { apply_option(setters, name, value); });
}

std::vector<Tensor> borrow(const tilefuse_tensor* first, size_t count, std::string_view role);

tilefuse_plan* new_handle(const Plan& plan);
const Plan& plan_of(const tilefuse_plan* handle);

}  // namespace tilefuse::api
