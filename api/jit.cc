#include "tilefuse/jit.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <set>

#include "api/input_shapes.h"
#include "api/kept_model.h"
#include "api/running.h"
#include "ir/model_info.h"
#include "support/error.h"

namespace tilefuse {

class JitSession::Impl {
 public:
  using Run = std::function<void(api::Runner&)>;

  Impl(std::shared_ptr<api::KeptModel> source, CompileOptions compiling, SessionOptions running,
       std::shared_ptr<runtime::RandomSeries> series = nullptr)
      : source_(std::move(source)),
        compiling_(std::move(compiling)),
        running_(std::move(running)),
        series_(series ? std::move(series) : std::make_shared<runtime::RandomSeries>(running_.seed)) {
    frontend::ImportState state;
    try {
      add_variant({}, {}, state);
      model_ = variants_.front().plan.model();
      inputs_ = variants_.front().plan.inputs();
    } catch (const Error& error) {
      const bool is_models_fault =
          error.kind() == ErrorKind::kInvalidModel || error.kind() == ErrorKind::kUnsupported;
      if (!is_models_fault || state.doubt.empty()) throw;
      model_ = std::move(state.model);
      inputs_ = api::to_public(ir::ports_of(model_.inputs));
    }
  }

  std::shared_ptr<Impl> with_options(const CompileOptions& compiling) const {
    return std::make_shared<Impl>(source_, compiling, running_, series_);
  }
  const CompileOptions& options() const { return compiling_; }

  ModelInfo model() const {
    const std::scoped_lock lock(mutex_);
    return model_;
  }
  std::optional<Plan> plan() const {
    const std::scoped_lock lock(mutex_);
    return variants_.empty() ? std::nullopt : std::optional(variants_.front().plan);
  }
  const std::vector<TensorInfo>& inputs() const { return inputs_; }
  int64_t compilations() const { return compilations_; }

  // The variant that ran last is tried first, so a model that needs only one pays nothing for the others.
  void run(std::span<const Tensor> inputs, const Run& run) {
    const std::scoped_lock lock(mutex_);
    std::optional<Search> search;
    if (variants_.empty()) advance(search.emplace(inputs, model_));
    for (;;) {
      Variant& variant = variants_.front();
      try {
        return run(*variant.runner);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kInvalidArgument) throw;
        if (!search) search.emplace(inputs, model_);
        if (!search->blames(variant) || !advance(*search)) throw;
      }
    }
  }

 private:
  static constexpr size_t kMostVariants = 8;
  static constexpr int kMostCompilationsInOneRun = 32;

  struct Variant {
    api::InputShapes shapes;
    std::vector<frontend::Guard> guards;
    Plan plan;
    std::unique_ptr<api::Runner> runner;

    bool is_refuted_by(const frontend::Hints& sizes) const {
      return std::ranges::any_of(guards,
                                 [&](const frontend::Guard& guard) { return guard.is_refuted_by(sizes); });
    }
  };

  // What the failures of one run have shown about it.
  struct Search {
    Search(std::span<const Tensor> tensors, const ModelInfo& model)
        : shapes(api::shapes_to_admit(model.inputs, tensors)) {
      // What the first plan would have found out by failing.
      for (const ValueInfo& input : model.inputs) {
        const size_t count = ir::ports_of({&input, 1}).size();
        if (count > tensors.size()) break;
        if (count == 1) note_sizes(input, tensors.front());
        tensors = tensors.subspan(count);
      }
    }

    void note_sizes(const ValueInfo& input, const Tensor& tensor) {
      const auto given = shapes.find(input.name);
      const std::vector<Dim>& axes = given != shapes.end() ? given->second : input.shape.value();
      for (size_t axis = 0; axis < std::min(axes.size(), tensor.shape().size()); ++axis)
        sizes[ir::symbol_name(input.name, axis, axes[axis])] = tensor.shape()[axis];
    }

    // Whether another variant might do better than this one, which has just failed.
    bool blames(const Variant& variant) {
      if (variant.shapes != shapes) return true;
      for (const auto& [name, size] : variant.runner->sizes()) sizes[name] = size;
      // A loop whose turns need different variants would go round for ever.
      return variant.is_refuted_by(sizes) && seen.insert(sizes).second;
    }

    api::InputShapes shapes;
    frontend::Hints sizes;
    std::set<frontend::Hints> seen;
    int compilations = 0;
  };

  // Brings to the front a variant that fits all that is known.
  bool advance(Search& search) {
    const auto fits = std::ranges::find_if(variants_, [&](const Variant& variant) {
      return variant.shapes == search.shapes && !variant.is_refuted_by(search.sizes);
    });
    if (fits != variants_.end()) {
      variants_.splice(variants_.begin(), variants_, fits);
      return true;
    }
    if (++search.compilations > kMostCompilationsInOneRun) return false;
    frontend::ImportState state;
    add_variant(search.shapes, search.sizes, state);
    const ModelInfo& compiled = variants_.front().plan.model();
    if (compilations_ == 1) model_.outputs = compiled.outputs;
    model_.strings = compiled.strings;
    return true;
  }

  void add_variant(const api::InputShapes& shapes, const frontend::Hints& sizes,
                   frontend::ImportState& state) {
    CompileOptions options = compiling_;
    for (const auto& [name, shape] : shapes) options.model.shapes[name] = shape;
    for (const auto& [name, size] : sizes) options.model.hints[name] = size;
    for (const std::string& text : model_.strings) state.strings.intern(text);
    const Plan plan = source_->compile(options, state);
    auto runner = std::make_unique<api::Runner>(api::Launch::of(plan, running_), series_);
    variants_.emplace_front(shapes, std::move(state.guards), plan, std::move(runner));
    if (variants_.size() > kMostVariants) variants_.pop_back();
    ++compilations_;
  }

  std::shared_ptr<api::KeptModel> source_;
  CompileOptions compiling_;
  SessionOptions running_;
  std::shared_ptr<runtime::RandomSeries> series_;
  std::vector<TensorInfo> inputs_;
  std::atomic<int64_t> compilations_ = 0;

  mutable ForkSafeMutex mutex_;
  ModelInfo model_;
  std::list<Variant> variants_;  // From the one that was used last.
};

JitSession::JitSession(const std::filesystem::path& model, const CompileOptions& compiling,
                       const SessionOptions& running)
    : impl_(std::make_shared<Impl>(std::make_shared<api::KeptModel>(model), compiling, running)) {}

JitSession::JitSession(std::span<const std::byte> model, const CompileOptions& compiling,
                       const SessionOptions& running)
    : impl_(std::make_shared<Impl>(std::make_shared<api::KeptModel>(model), compiling, running)) {}

JitSession JitSession::with_options(const CompileOptions& compiling) const {
  return JitSession(impl_->with_options(compiling));
}

const CompileOptions& JitSession::options() const { return impl_->options(); }
ModelInfo JitSession::model() const { return impl_->model(); }
const std::vector<TensorInfo>& JitSession::inputs() const { return impl_->inputs(); }
std::optional<Plan> JitSession::plan() const { return impl_->plan(); }
int64_t JitSession::compilations() const { return impl_->compilations(); }

std::vector<Tensor> JitSession::run(std::span<const Tensor> inputs) {
  std::vector<Tensor> outputs;
  const auto run = [&](api::Runner& runner) { outputs = runner.run(inputs); };
  impl_->run(inputs, std::cref(run));
  return outputs;
}

void JitSession::run_allocating(std::span<const Tensor> inputs, const OutputAllocator& allocate) {
  const auto run = [&](api::Runner& runner) { runner.run(inputs, allocate); };
  impl_->run(inputs, std::cref(run));
}

}  // namespace tilefuse
