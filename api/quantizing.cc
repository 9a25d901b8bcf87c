#include "api/quantizing.h"

#include "api/bridge.h"
#include "support/error.h"
#include "support/text.h"

namespace tilefuse {
namespace {

using passes::WeightFormat;

std::vector<WeightFormat> formats_of(const CompileOptions& all) {
  const QuantizeOptions& options = all.quantize;
  std::vector<std::string> names{options.format};
  // A plan for a GPU holds a byte for each code of 3, 5 or 6 bits.
  if (options.format == "auto")
    names = all.target == "cpu" ? std::vector<std::string>{"int3", "int4", "int5", "int6", "int8"}
                                : std::vector<std::string>{"int4", "int8"};
  std::vector<WeightFormat> formats;
  for (const std::string& name : names) {
    const WeightFormat* format = passes::weight_format_named(name);
    if (format) formats.push_back(*format);
    if (format || name.empty()) continue;
    fail(ErrorKind::kInvalidArgument, "there is no weight format {}; the formats are {}, and 'auto'",
         quote(name), quote_list(weight_formats(), weight_formats().size()));
  }
  if (options.block_size < 0 || options.block_size > INT32_MAX)
    fail(ErrorKind::kInvalidArgument, "the block size is {}, but must be from 0 to {}", options.block_size,
         INT32_MAX);
  if (options.block_size == 0) return formats;
  if (formats.empty() || formats.front().block_size == ir::Encoding::kWhole)
    fail(ErrorKind::kInvalidArgument, "a block size needs a weight format that has blocks");
  for (WeightFormat& format : formats) format.block_size = options.block_size;
  return formats;
}

void check_aim(const QuantizeOptions& options) {
  constexpr double kMostBits = 64;
  const bool is_in_range = options.size >= 0 && options.bits >= 0 && options.bits <= kMostBits;
  if (!is_in_range)
    fail(ErrorKind::kInvalidArgument, "a size cannot be negative, and the bits must be from 0 to {}",
         kMostBits);
  const int aims = (options.size > 0 ? 1 : 0) + (options.bits > 0 ? 1 : 0);
  if (options.format == "auto" && aims != 1)
    fail(ErrorKind::kInvalidArgument,
         "the format 'auto' needs either a size or a number of bits a weight to aim at");
  if (options.format != "auto" && aims != 0)
    fail(ErrorKind::kInvalidArgument, "a size or a number of bits needs the format 'auto'");
}

}  // namespace

std::optional<calibration::Options> api::calibration_options_of(const CompileOptions& options) {
  constexpr int kMostBitsCalibrated = 6;
  const QuantizeOptions& given = options.quantize;
  const std::vector<WeightFormat> formats = formats_of(options);
  check_aim(given);
  const bool has_samples = !given.calibration.empty();
  if (formats.empty()) {
    if (has_samples) fail(ErrorKind::kInvalidArgument, "calibration inputs need a weight format");
    return std::nullopt;
  }
  const WeightFormat& narrowest = formats.front();
  if (given.rounding == Rounding::kCalibrated && !narrowest.can_be_calibrated())
    fail(ErrorKind::kInvalidArgument, "only integer and FP4 formats can be calibrated, and not {}",
         narrowest.name);
  const bool is_usual =
      narrowest.can_be_calibrated() && (has_samples || narrowest.bits() <= kMostBitsCalibrated);
  return calibration::Options{
      .formats = formats,
      .calibrates =
          given.rounding == Rounding::kByFormat ? is_usual : given.rounding == Rounding::kCalibrated,
      .samples = tensors_of(given.calibration),
      .quantizes_convolutions =
          has_samples && given.format == "int8" &&
          activation_type(given.activations).value_or(ElementType::kInt8) == ElementType::kInt8,
      .excluded = given.exclude,
      .most_plan_bytes = given.size,
      .most_bits = given.bits};
}

std::optional<ElementType> api::activation_type(Activations activations) {
  switch (activations) {
    case Activations::kFloat: return ElementType::kFloat32;
    case Activations::kInt8: return ElementType::kInt8;
    case Activations::kBfloat16: return ElementType::kBfloat16;
    default: return std::nullopt;
  }
}

std::vector<calibration::NamedTensors> api::tensors_of(std::span<const Sample> samples) {
  std::vector<calibration::NamedTensors> all;
  for (const Sample& sample : samples) {
    calibration::NamedTensors& own = all.emplace_back();
    for (const auto& [name, tensor] : sample)
      own[name] = {view_of(tensor), std::make_shared<const Tensor>(tensor)};
  }
  return all;
}

std::vector<std::string> weight_formats() {
  std::vector<std::string> names;
  for (const WeightFormat& format : passes::weight_formats()) names.emplace_back(format.name);
  return names;
}

}  // namespace tilefuse
