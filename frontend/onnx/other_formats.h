#pragma once

#include <string_view>

namespace tilefuse::frontend {

// Throws kInvalidModel, with what to do instead, if a file starts as one that is often taken for an ONNX
// model.
void refuse_other_formats(std::string_view content);

}  // namespace tilefuse::frontend
