#include "cli/inputs.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "cli/display.h"
#include "cli/npy.h"
#include "support/error.h"
#include "support/extension.h"
#include "support/files.h"
#include "support/text.h"
#include "tilefuse/compile.h"

namespace tilefuse::cli {
namespace {

Tensor convert(const Tensor& tensor, const TensorInfo& wanted) {
  const bool narrows = tensor.type() == ElementType::kFloat64 && is_float(wanted.type);
  // The session refuses any other difference, with both types in its message.
  if (tensor.type() == wanted.type || !(narrows || (is_integer(tensor.type()) && is_integer(wanted.type))))
    return tensor;

  // A float may be rounded, but not overflow. An integer that wraps changes by so much that float64 shows it.
  const auto fits = [&](double given, double kept) {
    return narrows ? std::isfinite(kept) || !std::isfinite(given) : given == kept;
  };
  Tensor converted = tensor.cast(wanted.type);
  const Tensor before = tensor.cast(ElementType::kFloat64);
  const Tensor after = converted.cast(ElementType::kFloat64);
  const auto lost = std::ranges::mismatch(before.elements<double>(), after.elements<double>(), fits).in1;
  if (lost != before.elements<double>().end()) {
    fail(ErrorKind::kInvalidArgument, "input {} holds {}, which does not fit the model's {}",
         quote(wanted.name), narrows ? fmt::to_string(*lost) : fmt::format("{:.0f}", *lost),
         name_of(wanted.type));
  }
  return converted;
}

// With `strings` for an input that takes them.
Tensor read_tensor(const std::filesystem::path& path, Strings* strings) {
  if (is_npz(path)) {
    fail(ErrorKind::kInvalidArgument,
         "{} is an archive that names its own arrays: give it without NAME=", quote(path.string()));
  }
  if (!is_npy(path) && !has_extension(path, ".npy")) {
    if (!strings) return read_onnx_tensor(path);
    return read_onnx_value(path, {.is_text = true}, std::bind_front(&Strings::number_of, strings))
        .value()
        .front();
  }
  const SharedBytes file = read_file(path);
  return with_context(quote(path.string()), [&] { return parse_npy(file.text(), strings); });
}

class InputReader {
 public:
  InputReader(std::span<const TensorInfo> wanted, Strings& strings)
      : wanted_(wanted), strings_(strings), given_(wanted.size()) {}

  // Both a name and a path may hold '=', so the model's names decide where the one ends.
  void read(const std::string& flag) {
    const TensorInfo* named = nullptr;
    for (const TensorInfo& input : wanted_) {
      if (flag.starts_with(input.name + "=") && (!named || input.name.size() > named->name.size()))
        named = &input;
    }
    if (named) return set_from_file(named->name, flag.substr(named->name.size() + 1));

    std::error_code ignored;
    if (flag.contains('=') && !std::filesystem::exists(flag, ignored))
      refuse_name(flag.substr(0, flag.find('=')));
    if (is_npz(flag)) {
      with_context(quote(flag), [&] {
        for (const auto& [name, tensor] : read_npz(flag, strings_)) set(name, tensor);
      });
    } else if (wanted_.size() == 1) {
      set_from_file(wanted_.front().name, flag);
    } else {
      fail(ErrorKind::kInvalidArgument, "say which input {} is, as NAME=FILE; the inputs are {}", quote(flag),
           names());
    }
  }

  const GivenInputs& given() const { return given_; }

 private:
  std::string names() const {
    std::vector<std::string> all;
    for (const TensorInfo& input : wanted_) all.push_back(input.name);
    return quote_list(all, 32);
  }

  [[noreturn]] void refuse_name(const std::string& name) const {
    fail(ErrorKind::kInvalidArgument, "the model has no input {}; its inputs are {}", quote(name), names());
  }

  void set(const std::string& name, const Tensor& tensor) {
    const auto input = std::ranges::find(wanted_, name, &TensorInfo::name);
    if (input == wanted_.end()) refuse_name(name);
    std::optional<Tensor>& place = given_[input - wanted_.begin()];
    if (place) fail(ErrorKind::kInvalidArgument, "input {} is given twice", quote(name));
    place = convert(tensor, *input);
  }

  void set_from_file(const std::string& name, const std::filesystem::path& path) {
    set(name, read_tensor(path, strings_.are_in(name) ? &strings_ : nullptr));
  }

  std::span<const TensorInfo> wanted_;
  Strings& strings_;
  GivenInputs given_;
};

Tensor make_up(const TensorInfo& input, const Dims& dims, std::mt19937& random) {
  std::vector<int64_t> shape;
  for (const Axis& axis : input.shape) shape.push_back(axis.size ? *axis.size : dims.at(axis.formula));
  Tensor values(ElementType::kFloat32, shape);
  std::normal_distribution<float> normal;
  for (float& value : values.elements<float>()) value = is_float(input.type) ? normal(random) : 1;
  return input.type == values.type() ? values : values.cast(input.type);
}

}  // namespace

GivenInputs read_inputs(std::span<const std::string> flags, std::span<const TensorInfo> wanted,
                        Strings& strings) {
  InputReader reader(wanted, strings);
  for (const std::string& flag : flags) reader.read(flag);
  return reader.given();
}

std::map<std::string, Tensor> read_named_inputs(std::span<const std::string> flags) {
  std::map<std::string, Tensor> tensors;
  Strings none{ModelInfo()};
  for (const std::string& flag : flags) {
    const size_t equals = flag.find('=');
    if (is_npz(flag)) {
      tensors.merge(with_context(quote(flag), [&] { return read_npz(flag, none); }));
    } else if (equals != std::string::npos) {
      tensors.emplace(flag.substr(0, equals), read_tensor(flag.substr(equals + 1), nullptr));
    } else {
      fail(ErrorKind::kInvalidArgument, "{} is not NAME=FILE, and no .npz file", quote(flag));
    }
  }
  return tensors;
}

std::vector<Tensor> require_all(const GivenInputs& given, std::span<const TensorInfo> wanted) {
  std::vector<Tensor> tensors;
  std::string missing;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (const std::optional<Tensor>& tensor = given[i]) {
      tensors.push_back(*tensor);
    } else {
      missing += fmt::format("\n  {}: {}", quote(wanted[i].name), format_type(wanted[i]));
    }
  }
  if (!missing.empty())
    fail(ErrorKind::kInvalidArgument, "these inputs are missing; give each as -i NAME=FILE:{}", missing);
  return tensors;
}

Dims complete_dims(Dims dims, std::span<const TensorInfo> inputs, int64_t batch) {
  constexpr int64_t kModestSize = 32;
  std::set<std::string> symbols;
  for (const TensorInfo& input : inputs) {
    for (const Axis& axis : input.shape) {
      if (axis.size) continue;
      symbols.insert(axis.formula);
      dims.emplace(axis.formula, &axis == input.shape.data() && input.shape.size() > 1 ? batch : kModestSize);
    }
  }
  for (const auto& [name, size] : dims) {
    if (symbols.contains(name)) continue;
    fail(ErrorKind::kInvalidArgument, "no input has a symbolic axis {}; the symbols are {}", quote(name),
         quote_list(std::vector(symbols.begin(), symbols.end())));
  }
  return dims;
}

std::vector<Tensor> read_or_make_up_inputs(const Rank& rank, const Plan& plan, int64_t batch) {
  const std::span<const TensorInfo> wanted = plan.inputs();
  Strings strings(plan.model());
  const GivenInputs given = read_inputs(rank.arguments.inputs, wanted, strings);
  for (const ValueInfo& input : plan.model().inputs) {
    const auto index = std::ranges::find(wanted, input.name + ".index", &TensorInfo::name);
    if ((input.is_optional || input.kind == ValueInfo::Kind::kSequence) && index != wanted.end() &&
        !given[index - wanted.begin()])
      fail(ErrorKind::kInvalidArgument,
           "a sequence or an optional cannot be made up; give the tensors of input {}", quote(input.name));
  }
  Dims dims = rank.arguments.dims;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const std::optional<Tensor>& tensor = given[i];
    for (size_t axis = 0; tensor && axis < std::min(tensor->shape().size(), wanted[i].shape.size()); ++axis) {
      if (wanted[i].shape[axis].size) continue;
      const auto& [symbol, size] = *dims.emplace(wanted[i].shape[axis].formula, tensor->shape()[axis]).first;
      if (size == tensor->shape()[axis]) continue;
      fail(ErrorKind::kInvalidArgument, "input {} is {}, but {} is {}", quote(wanted[i].name),
           format_type(*tensor), symbol, size);
    }
  }
  dims = complete_dims(std::move(dims), wanted, batch);

  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same inputs each time.
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const std::optional<Tensor>& tensor = given[i];
    tensors.push_back(tensor ? *tensor : make_up(wanted[i], dims, random));
    if (tensor || !rank.is_first()) continue;
    fmt::println(stderr, "Made up input {}: {}, {}", quote(wanted[i].name), format_type(tensors.back()),
                 is_float(wanted[i].type) ? "normally distributed" : "all 1");
  }
  require_same_on_all_ranks(rank, plan, tensors);
  return tensors;
}

void require_same_on_all_ranks(const Rank& rank, const Plan& plan, std::span<const Tensor> inputs) {
  if (plan.ranks() == 1) return;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::span<char> bytes = inputs[i].elements<char>();
    const std::vector<std::string> all = rank.communicator.all_gather(
        fmt::format("{} with the hash {:016x}", format_type(inputs[i]),
                    std::hash<std::string_view>()({bytes.begin(), bytes.end()})));
    const auto odd = std::ranges::find_if(all, [&](const std::string& one) { return one != all.front(); });
    if (odd == all.end()) continue;
    fail(ErrorKind::kInvalidArgument,
         "a tensor-parallel plan needs the same inputs on all ranks, but {} is {} on rank 0, and {} on rank "
         "{}",
         quote(plan.inputs()[i].name), all.front(), *odd, odd - all.begin());
  }
}

}  // namespace tilefuse::cli
