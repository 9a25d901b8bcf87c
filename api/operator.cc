#include "tilefuse/operator.h"

#include <dlfcn.h>

#include <mutex>
#include <set>

#include "api/bridge.h"
#include "ir/ops/custom.h"
#include "support/error.h"
#include "support/forks.h"
#include "support/text.h"

namespace tilefuse {

struct api::Sizes {
  static Size to_public(const ir::Size& size) { return Size(std::make_shared<const ir::Size>(size)); }
  static ir::Size of(const Size& size) {
    return size.formula_ ? *static_cast<const ir::Size*>(size.formula_.get()) : ir::Size();
  }
};

using api::Sizes;

Size::Size(int64_t constant) : Size(Sizes::to_public(constant)) {}
std::optional<int64_t> Size::constant() const { return Sizes::of(*this).constant(); }
Size operator+(const Size& a, const Size& b) { return Sizes::to_public(Sizes::of(a) + Sizes::of(b)); }
Size operator-(const Size& a, const Size& b) { return Sizes::to_public(Sizes::of(a) - Sizes::of(b)); }
Size operator*(const Size& a, const Size& b) { return Sizes::to_public(Sizes::of(a) * Sizes::of(b)); }
Size operator/(const Size& a, const Size& b) {
  return Sizes::to_public(floor_div(Sizes::of(a), Sizes::of(b)));
}
Size min(const Size& a, const Size& b) { return Sizes::to_public(min(Sizes::of(a), Sizes::of(b))); }
Size max(const Size& a, const Size& b) { return Sizes::to_public(max(Sizes::of(a), Sizes::of(b))); }

namespace {

thread_local std::string plugin_being_loaded;

// Whatever a user's code throws becomes an Error, to which the callers add the node or the file.
decltype(auto) as_error(ErrorKind kind, const auto& body) {
  try {
    return body();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    fail(kind, "{}", printable(error.what()));
  } catch (...) {
    fail(kind, "it threw what is no std::exception");
  }
}

// The arguments are among the operator's attributes. A plan may be older than some of those.
Attributes attributes_of(const CustomOperator& custom, const ir::Attributes& arguments) {
  Attributes attributes = custom.attributes;
  for (const ir::Attribute& argument : arguments)
    std::visit([&]<class T>(T& value) { value = std::get<T>(argument.value); }, attributes.at(argument.name));
  return attributes;
}

ir::Types infer(const CustomOperator& custom, ir::Inference& inference, const ir::Attributes& arguments) {
  std::vector<TensorType> inputs;
  for (const ir::Type& input : inference.inputs()) {
    std::ranges::transform(input.shape, std::back_inserter(inputs.emplace_back(input.element).shape),
                           Sizes::to_public);
  }
  const auto demand = [&](auto require) {
    return [&inference, require](const Size& a, const Size& b, std::string_view complaint) {
      (inference.*require)(Sizes::of(a), Sizes::of(b), complaint);
    };
  };
  const Attributes attributes = attributes_of(custom, arguments);
  const ShapeCall call{inputs, attributes, demand(&ir::Inference::require_equal),
                       demand(&ir::Inference::require_at_most)};
  ir::Types outputs;
  for (const TensorType& output : as_error(ErrorKind::kInvalidModel, [&] { return custom.infer(call); })) {
    if (!ir::element_type_numbered(std::to_underlying(output.type)))
      fail(ErrorKind::kInvalidModel, "its shape rule gives a type that ONNX lacks");
    std::ranges::transform(output.shape, std::back_inserter(outputs.emplace_back(output.type).shape),
                           Sizes::of);
  }
  return outputs;
}

class Kernel final : public ir::CustomKernel {
 public:
  Kernel(const CustomOperator& custom, const ir::Attributes& arguments)
      : custom_(custom), attributes_(attributes_of(custom, arguments)) {}

  int64_t bind(const ir::Evaluation& tensors) override {
    inputs_ = borrow(tensors.inputs);
    outputs_ = borrow(tensors.outputs);
    if (!custom_.count_tiles) return 1;
    const int64_t tiles = as_error(ErrorKind::kInvalidArgument, [&] { return custom_.count_tiles(call()); });
    if (tiles < 1 || tiles > INT32_MAX)
      fail(ErrorKind::kInvalidArgument, "an operator asks for {} tiles", tiles);
    return tiles;
  }

  void run(int64_t tile) const override {
    as_error(ErrorKind::kInvalidArgument, [&] { custom_.run(call(), tile); });
  }

 private:
  static std::vector<Tensor> borrow(std::span<const ir::TensorView> views) {
    std::vector<Tensor> tensors;
    for (const ir::TensorView& view : views) tensors.push_back(api::to_public(ir::Tensor{view}));
    return tensors;
  }
  KernelCall call() const { return {inputs_, outputs_, attributes_}; }

  const CustomOperator& custom_;
  Attributes attributes_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
};

}  // namespace

void register_operator(CustomOperator definition) {
  if (definition.type.empty() || !definition.infer || !definition.run)
    fail(ErrorKind::kInvalidArgument, "an operator needs a type, a shape rule and a kernel");
  const bool is_onnx = definition.domain.empty() || definition.domain == "ai.onnx";
  const std::string name = is_onnx ? definition.type : definition.domain + "." + definition.type;
  const auto custom = std::make_shared<const CustomOperator>(std::move(definition));

  ir::Attributes defaults;
  for (const auto& [key, fallback] : custom->attributes)
    std::visit([&](const auto& value) { defaults.push_back({key, value}); }, fallback);
  ir::define_custom(name, {plugin_being_loaded, defaults,
                           [custom](ir::Inference& inference, const ir::Attributes& arguments) {
                             return infer(*custom, inference, arguments);
                           },
                           [custom](const ir::Attributes& arguments) {
                             return std::make_unique<Kernel>(*custom, arguments);
                           }});
}

void load_plugin(const std::filesystem::path& library) {
  static ForkSafeMutex mutex;
  static std::set<void*> loaded;
  thread_local bool holds_mutex = false;  // A plugin may load another.
  std::unique_lock lock(mutex, std::defer_lock);
  if (!holds_mutex) lock.lock();
  const std::shared_ptr<void> leave(
      nullptr, [outer = std::exchange(holds_mutex, true)](void*) { holds_mutex = outer; });
  // With a slash in the path, the loader searches nowhere else.
  void* handle = dlopen(("." / library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle)
    fail(ErrorKind::kIo, "cannot load the plugin {}: {}", quote(library.string()), printable(dlerror()));
  if (loaded.contains(handle)) return;

  with_context(quote(library.string()), [&] {
    const auto entry = reinterpret_cast<void (*)()>(dlsym(handle, "tilefuse_plugin_register"));
    if (!entry) fail(ErrorKind::kInvalidArgument, "it is no plugin, for it has no TILEFUSE_PLUGIN");
    std::string outer = std::exchange(plugin_being_loaded, library.filename().string());
    const std::shared_ptr<void> restore(nullptr, [&](void*) { plugin_being_loaded = std::move(outer); });
    as_error(ErrorKind::kInvalidArgument, entry);
  });
  loaded.insert(handle);
}

}  // namespace tilefuse
