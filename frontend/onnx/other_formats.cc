#include "frontend/onnx/other_formats.h"

#include <array>

#include "support/error.h"

namespace tilefuse::frontend {
namespace {

using namespace std::string_view_literals;

struct Format {
  size_t offset;
  std::string_view magic;
  std::string_view advice;
};

constexpr std::array kFormats{
    Format{0, "version https://git-lfs", "a Git LFS pointer, not the model itself; run `git lfs pull`"},
    Format{4, "ORTM", "in ONNX Runtime's own .ort format; use the .onnx file that it was converted from"},
    Format{0, "GGUF", "a GGUF file, not ONNX; export the original checkpoint to ONNX"},
    // The length of its JSON header comes first, in 64 bits.
    Format{4, "\0\0\0\0{"sv,
           "a safetensors file, which holds weights but no graph; export the model to ONNX"},
    Format{4, "TFL3", "a TensorFlow Lite model; convert it to ONNX"},
    Format{0, "PK\x03\x04",
           "a zip archive, such as a PyTorch checkpoint; unpack it, or export the model to ONNX"},
    Format{0, "\x89HDF", "an HDF5 file, such as a Keras model; convert it to ONNX"},
    Format{0, "\x1f\x8b", "compressed with gzip; unpack it"},
    Format{0, "<!DOCTYPE html", "a web page, not the model itself; download the raw file"},
    Format{0, "<!doctype html", "a web page, not the model itself; download the raw file"},
};

}  // namespace

void refuse_other_formats(std::string_view content) {
  for (const auto& [offset, magic, advice] : kFormats) {
    if (content.size() > offset && content.substr(offset).starts_with(magic))
      fail(ErrorKind::kInvalidModel, "it is {}", advice);
  }
}

}  // namespace tilefuse::frontend
