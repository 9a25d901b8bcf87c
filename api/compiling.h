#pragma once

#include <filesystem>

#include "ir/graph.h"
#include "tilefuse/compile.h"

namespace tilefuse::api {

ir::Graph read_graph(const std::filesystem::path& model, const ModelOptions& options);

}  // namespace tilefuse::api
