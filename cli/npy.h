// NumPy's .npy and .npz files.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "cli/strings.h"
#include "support/atomic_file.h"
#include "tilefuse/tensor.h"

namespace tilefuse::cli {

inline constexpr FileKind kNpyFiles{"a NumPy array", ".npy", "\x93NUMPY"};

bool is_npy(const std::filesystem::path& path);
bool is_npz(const std::filesystem::path& path);

// Takes either byte order, and either C or Fortran order. With `strings`, the array must be of str, and gives
// their numbers.
Tensor parse_npy(std::string_view bytes, Strings* strings = nullptr);
std::map<std::string, Tensor> read_npz(const std::filesystem::path& path, Strings& strings);

bool numpy_has(ElementType type);
void write_npy(const std::filesystem::path& path, const Tensor& tensor);
// As an array of str.
void write_npy(const std::filesystem::path& path, const Tensor& numbers, const Strings& strings);

}  // namespace tilefuse::cli
