// NumPy's .npy and .npz files.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "support/atomic_file.h"
#include "tilefuse/tensor.h"

namespace tilefuse::cli {

inline constexpr FileKind kNpyFiles{"a NumPy array", ".npy", "\x93NUMPY"};

bool is_npy(const std::filesystem::path& path);
bool is_npz(const std::filesystem::path& path);

// Takes either byte order, and either C or Fortran order.
Tensor parse_npy(std::string_view bytes);
std::map<std::string, Tensor> read_npz(const std::filesystem::path& path);

bool numpy_has(ElementType type);
void write_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace tilefuse::cli
