#include "cli/quantization.h"

#include <algorithm>
#include <map>

#include "cli/display.h"
#include "cli/npy.h"
#include "cli/python_package.h"
#include "support/error.h"
#include "support/extension.h"
#include "support/text.h"

namespace tilefuse::cli {
namespace {

// int4 (90) and int6 (31)
std::string format_mix(std::span<const QuantizedLayer> layers) {
  std::map<std::string, int> counts;
  for (const QuantizedLayer& layer : layers) ++counts[layer.format];
  if (counts.size() == 1) return counts.begin()->first;
  std::vector<std::string> parts;
  for (const auto& [format, count] : counts) parts.push_back(fmt::format("{} ({})", format, count));
  return fmt::to_string(fmt::join(parts, ", "));
}

}  // namespace

void read_samples(const std::filesystem::path& path, std::vector<Sample>& samples) {
  std::vector<std::filesystem::path> files{path};
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
    files.clear();
    for (const std::filesystem::path& file : std::filesystem::directory_iterator(path)) {
      // macOS leaves hidden files with the same endings on foreign disks.
      if (has_extension(file, ".npz") && !file.filename().string().starts_with('.')) files.push_back(file);
    }
    if (files.empty()) fail(ErrorKind::kInvalidArgument, "{} holds no .npz file", quote(path.string()));
    std::ranges::sort(files);
  } else if (!std::filesystem::exists(path, ignored)) {
    fail(ErrorKind::kIo, "{} does not exist", quote(path.string()));
  } else if (has_extension(path, ".txt")) {
    throw NeedsPackage(fmt::format("{} is text", quote(path.string())));
  }
  for (const std::filesystem::path& file : files) {
    Strings none{ModelInfo()};
    samples.push_back(with_context(quote(file.string()), [&] { return read_npz(file, none); }));
  }
}

void print_quantization(const std::string& format, const Quantization& quantization) {
  const auto& [is_calibrated, source, layers, divergence] = quantization;
  if (layers.empty())
    return fmt::println("Quantized nothing: no matmul has a float weight that {} would shrink", format);
  int64_t before = 0;
  int64_t after = 0;
  for (const QuantizedLayer& layer : layers) {
    before += layer.bytes_before;
    after += layer.bytes_after;
  }
  fmt::print("Quantized {} weight{} to {}: {} before, {} after. ", layers.size(),
             layers.size() == 1 ? "" : "s", printable(format_mix(layers)), format_bytes(before),
             format_bytes(after));
  print_worst_layers(layers);
  if (divergence) print_divergence(*divergence, source);
  if (is_calibrated && source != SampleSource::kGiven && source != SampleSource::kOwnText) {
    fmt::println(
        "It was calibrated {}. Typical inputs, given with --calibration, would let each layer make up for "
        "its "
        "own rounding and that of the layers before it.",
        source == SampleSource::kNone ? "on its weights alone" : "on random tokens");
  }
}

void print_worst_layers(std::vector<QuantizedLayer> layers) {
  constexpr size_t kWorstShown = 5;
  if (layers.empty()) return;
  std::ranges::stable_sort(layers, std::greater(), [](const QuantizedLayer& layer) {
    return layer.output_error.value_or(layer.relative_error);
  });
  fmt::println("The largest errors:");
  Table table({">relative error", ">in its output", "format", "weight", "nodes"});
  for (const QuantizedLayer& layer : std::span(layers).first(std::min(layers.size(), kWorstShown))) {
    table.add({fmt::format("{:.2e}", layer.relative_error),
               layer.output_error ? fmt::format("{:.2e}", *layer.output_error) : "", printable(layer.format),
               format_list(layer.shape), format_nodes(layer.nodes)});
  }
  table.print();
}

void print_divergence(const Divergence& divergence, SampleSource source) {
  const std::string_view origin = source == SampleSource::kOwnText        ? "its own text"
                                  : source == SampleSource::kRandomTokens ? "random tokens"
                                                                          : "the samples";
  fmt::print("Against the float model, on {} {} of {}: ", divergence.rows,
             divergence.predictions ? "tokens" : "rows", origin);
  if (const std::optional<Divergence::Predictions>& predictions = divergence.predictions) {
    fmt::println(
        "KL divergence {:.3g}, perplexity {:.2f} from {:.2f}, the same likeliest token {:.1f}% of the time",
        predictions->kl, predictions->perplexity, predictions->original_perplexity,
        100 * divergence.agreement);
  } else {
    fmt::println("mean cosine {:.5f}, relative error {:.2e}", divergence.cosine, divergence.relative_error);
  }
}

}  // namespace tilefuse::cli
