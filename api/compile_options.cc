// The one table of the compiler's options. The command, C, Python and the plugin all go through it.
#include "runtime/plan.h"
#include "support/text_options.h"
#include "tilefuse/compile.h"

namespace tilefuse {
namespace {

using runtime::Tuning;
using Text = std::string_view;
using enum OptionInfo::Kind;

struct Row {
  OptionInfo info;
  void (*set)(CompileOptions& options, Text value);
};

std::string one_of(Text word, const std::vector<std::string>& words) {
  if (!std::ranges::contains(words, word))
    fail(ErrorKind::kInvalidArgument, "{} is none of {}", quote(word), quote_list(words, words.size()));
  return std::string(word);
}

void set_size(Dims& sizes, Text text) {
  const auto [name, value] = name_and_value(text, "NAME=N");
  sizes[name] = parse_integer(value, 0, INT64_MAX);
}

void set_shape(CompileOptions& options, Text text) {
  const auto [input, axes] = name_and_value(text, "INPUT=AXES");
  std::vector<Dim> shape;
  for (const auto part : std::views::split(axes, ',')) {
    const Text axis(part);
    if (axis.empty() || to_number<int64_t>(axis)) {
      shape.emplace_back(parse_integer(axis, 0, INT64_MAX));
    } else {
      shape.push_back(axis == "?" ? Dim() : Dim(std::string(axis)));
    }
  }
  options.model.shapes[input] = std::move(shape);
}

void set_tile(CompileOptions& options, Text text) {
  std::vector<int64_t> sizes;
  for (const auto part : std::views::split(text, 'x'))
    sizes.push_back(parse_integer(Text(part), 0, Tuning::kMaxTileSize));
  if (sizes.size() != 3)
    fail(ErrorKind::kInvalidArgument, "{} is not three sizes, such as 64x64x256", quote(text));
  std::tie(options.tile_rows, options.tile_columns, options.tile_depth) =
      std::tie(sizes[0], sizes[1], sizes[2]);
}

void set_kv_type(CompileOptions& options, Text text) {
  using enum ElementType;
  word_into(
      options.kv_type,
      {{"float16", kFloat16}, {"float32", kFloat32}, {"f16", kFloat16}, {"f32", kFloat32}, {"int8", kInt8}})(
      text);
}

// Such as 90MB or 1.5GiB.
int64_t parse_bytes(Text text) {
  constexpr double kMostBytes = 1e15;
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  std::string name(text.substr(digits));
  std::erase(name, ' ');
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  const std::map<std::string, double> units{{"", 1},     {"B", 1},        {"KB", 1e3},     {"MB", 1e6},
                                            {"GB", 1e9}, {"KIB", 0x1p10}, {"MIB", 0x1p20}, {"GIB", 0x1p30}};
  const double bytes =
      units.contains(name) ? to_number<double>(text.substr(0, digits)).value_or(0) * units.at(name) : 0;
  if (bytes < 1 || bytes > kMostBytes)
    fail(ErrorKind::kInvalidArgument, "{} is not a size, such as 90MB", quote(text));
  return std::llround(bytes);
}

void set_format(CompileOptions& options, Text text) {
  std::vector<std::string> formats = weight_formats();
  formats.emplace_back("auto");
  options.quantize.format = text.empty() ? "" : one_of(text, formats);
}

constexpr std::array kRows{
    Row{{"activations", kValue, "float|int8|bf16",
         "What narrow weights are multiplied by [default: float, unless the model asks]", true},
        [](CompileOptions& o, Text v) {
          word_into(o.quantize.activations, {{"float", Activations::kFloat},
                                             {"int8", Activations::kInt8},
                                             {"bf16", Activations::kBfloat16}})(v);
        }},
    Row{{"bits", kValue, "B", "For --quantize auto: the most bits a weight, scales included", true},
        [](CompileOptions& o, Text v) { o.quantize.bits = parse_number<double>(v); }},
    Row{{"block_size", kValue, "N", "The weights along K that share a scale [default: the format's own]",
         true},
        [](CompileOptions& o, Text v) { o.quantize.block_size = parse_integer(v, 0, INT32_MAX); }},
    Row{{"comm_turns", kValue, "N",
         "The chunks in which a matmul is all-reduced [default: chosen for the link]", true},
        [](CompileOptions& o, Text v) { o.comm_turns = parse_integer(v, 0, Tuning::kMaxTurns); }},
    Row{{"data_folder", kValue, "DIR", "Where the model's external data lies [default: beside its file]"},
        [](CompileOptions& o, Text v) { o.model.data_folder = v; }},
    Row{{"dim", kList, "NAME=N", "Fix the size of a named axis"},
        [](CompileOptions& o, Text v) { set_size(o.model.dims, v); }},
    Row{{"encoder", kValue, "FILE",
         "With --paged-kv: a decoder's encoder [default: encoder_model.onnx beside it]"},
        [](CompileOptions& o, Text v) { o.encoder = v; }},
    Row{{"exclude", kList, "PATTERN", "Leave these nodes' weights and activations as they are", true},
        [](CompileOptions& o, Text v) { o.quantize.exclude.emplace_back(v); }},
    Row{{"fuse", kOnByDefault, "", "Run every operator as a step of its own", true},
        [](CompileOptions& o, Text v) { flag_into(o.fuse)(v); }},
    Row{{"hint", kList, "NAME=N", "A size in the runs to come, for the ranks that depend on it"},
        [](CompileOptions& o, Text v) { set_size(o.model.hints, v); }},
    Row{{"keep_input", kList, "NAME", "Keep an initializer that is also listed as an input"},
        [](CompileOptions& o, Text v) { o.model.keep_inputs.emplace(v); }},
    Row{{"kv_type", kValue, "float32|float16|int8",
         "The type of a paged cache [default: float16 only if the model's is]"},
        set_kv_type},
    Row{{"paged_kv", kOffByDefault, "", "Keep a decoder's cache in a pool of blocks, for generating"},
        [](CompileOptions& o, Text v) { flag_into(o.paged_kv)(v); }},
    Row{{"quantize", kValue, "FORMAT",
         "Quantize the matmuls' float weights, to int8, int4, mxfp4, auto or another format", true},
        set_format},
    Row{{"rounding", kValue, "calibrated|nearest",
         "How codes are chosen [default: calibrated for at most 6 bits, or with samples]", true},
        [](CompileOptions& o, Text v) {
          word_into(o.quantize.rounding,
                    {{"calibrated", Rounding::kCalibrated}, {"nearest", Rounding::kNearest}})(v);
        }},
    Row{{"shape", kList, "INPUT=AXES", "The shape of an input, such as x=batch,3,?,?, in place of its own"},
        set_shape},
    Row{{"size", kValue, "BYTES", "For --quantize auto: the most that the plan may take, such as 90MB"},
        [](CompileOptions& o, Text v) { o.quantize.size = parse_bytes(v); }},
    Row{{"split_k", kValue, "N", "Sum every matmul's K in this many parts", true},
        [](CompileOptions& o, Text v) { o.split_k = parse_integer(v, 0, Tuning::kMaxSplits); }},
    Row{{"target", kValue, "cpu|cuda", "What the plan runs on. Compiling needs no GPU [default: cpu]"},
        [](CompileOptions& o, Text v) { o.target = one_of(v, {"cpu", "cuda"}); }},
    Row{{"tensor_parallel", kValue, "N", "Shard the model over this many ranks", true},
        [](CompileOptions& o, Text v) {
          o.tensor_parallel = static_cast<int>(parse_integer(v, 1, runtime::kMaxShards));
        }},
    Row{{"tf32", kOffByDefault, "", "Let a GPU round the operands of dense float32 matmuls to 11 bits"},
        [](CompileOptions& o, Text v) { flag_into(o.tf32)(v); }},
    Row{{"tile", kValue, "MxNxK", "The tile of every matmul; 0 leaves a size to the device", true}, set_tile},
    Row{{"tokenizer_folder", kValue, "DIR",
         "With --paged-kv: the tokenizer and settings for the plan to keep [default: beside the model]"},
        [](CompileOptions& o, Text v) { o.tokenizer_folder = v; }},
    Row{{"winograd", kOnByDefault, "", "Sum 3x3 convolutions tap by tap, which is slower and rounds less"},
        [](CompileOptions& o, Text v) { flag_into(o.winograd)(v); }},
};

}  // namespace

std::vector<OptionInfo> compile_options() {
  return std::ranges::to<std::vector>(kRows | std::views::transform(&Row::info));
}

void set_option(CompileOptions& options, std::string_view name, std::string_view value) {
  Setters setters;
  for (const Row& row : kRows) setters.emplace(row.info.name, std::bind_front(row.set, std::ref(options)));
  apply_option(setters, name, value);
}

}  // namespace tilefuse
