#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "ir/tensor.h"
#include "tilefuse/model_info.h"

namespace tilefuse::frontend {

using StringNumbering = std::function<int64_t(std::string_view)>;

// The tensors in a `.pb` file of such a value, or nothing for an empty optional.
std::optional<std::vector<ir::Tensor>> read_value_file(const std::filesystem::path& path,
                                                       const ValueInfo& value,
                                                       const StringNumbering& number_of);

}  // namespace tilefuse::frontend
