#include "tilefuse/jit.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <ranges>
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
      keep(compile({}, {}, state));
      model_ = variants_.front().plan.model();
      inputs_ = variants_.front().plan.inputs();
    } catch (const Error& error) {
      if (!is_doubtful(error, state)) throw;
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
    draw_.reset();
    std::optional<Search> search;
    if (variants_.empty()) advance(search.emplace(inputs, model_));
    for (;;) {
      Variant& variant = variants_.front();
      try {
        return run(*variant.runner);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kInvalidArgument) throw;
        if (!search) search.emplace(inputs, model_);
        if (!search->may_blame(variant) || !advance(*search)) throw;
      }
    }
  }

 private:
  static constexpr size_t kMostVariants = 8;
  static constexpr int kMostCompilationsInOneRun = 64;

  struct Variant {
    int64_t number;
    api::InputShapes shapes;
    std::vector<frontend::Guard> guards;
    Plan plan;
    std::unique_ptr<api::Runner> runner;
  };

  // What is known of one run, from its inputs and its failures.
  struct Search {
    Search(std::span<const Tensor> tensors, const ModelInfo& model) : inputs(tensors) {
      std::tie(shapes, sizes) = api::admit(model.inputs, tensors);
    }

    bool fits(const Variant& variant) const {
      const auto is_refuted = [&](const frontend::Guard& guard) { return guard.is_refuted_by(sizes); };
      return variant.shapes == shapes && std::ranges::none_of(variant.guards, is_refuted);
    }

    // Whether another variant might do better than this one, which has just failed.
    bool may_blame(const Variant& variant) {
      if (variant.shapes != shapes) return true;
      learn_from(*variant.runner);
      // Twice, as when the turns of a loop need different variants.
      if (!failed.insert(variant.number).second) return false;
      if (!fits(variant)) return true;
      // A check runs as early as it can, so it may fail before the guard that it rests on.
      const auto is_decided = [&](const frontend::Guard& guard) {
        return !guard.can_be_probed || guard.is_decided_by(sizes);
      };
      probes = !std::ranges::all_of(variant.guards, is_decided);
      return probes;
    }

    void learn_from(api::Runner& runner) {
      for (const auto& [name, size] : runner.sizes()) sizes[name] = size;
    }

    std::span<const Tensor> inputs;
    api::InputShapes shapes;
    frontend::Hints sizes;
    std::set<int64_t> failed;
    bool probes = false;  // Whether guessing has gone wrong, so that sizes must be found out first.
    int compilations = 0;
  };

  // Brings to the front a variant that fits all that is known, and has not failed. Gives whether there is
  // one.
  bool advance(Search& search) {
    while (search.compilations++ < kMostCompilationsInOneRun) {
      const auto known = std::ranges::find_if(variants_, [&](const Variant& variant) {
        return search.fits(variant) && !search.failed.contains(variant.number);
      });
      if (known != variants_.end()) {
        variants_.splice(variants_.begin(), variants_, known);
        return true;
      }
      frontend::ImportState state{.wants_probe = search.probes};
      std::optional<Variant> variant;
      try {
        variant = compile(search.shapes, search.sizes, state);
      } catch (const Error& error) {
        if (!is_doubtful(error, state) || std::exchange(search.probes, true)) throw;
        continue;
      }
      if (state.is_probe) {
        variant->runner->run(search.inputs);
        search.learn_from(*variant->runner);
        continue;
      }
      const auto is_same = [&](const Variant& other) {
        return other.shapes == search.shapes && other.guards == variant->guards;
      };
      if (std::ranges::any_of(variants_, is_same)) return false;
      keep(std::move(*variant));
      return true;
    }
    fail(ErrorKind::kUnsupported, "the run takes over {} plans to settle its ranks",
         kMostCompilationsInOneRun);
  }

  static bool is_doubtful(const Error& error, const frontend::ImportState& state) {
    return !state.doubt.empty() && error.kind() != ErrorKind::kIo;
  }

  Variant compile(const api::InputShapes& shapes, const frontend::Hints& sizes,
                  frontend::ImportState& state) {
    CompileOptions options = compiling_;
    for (const auto& [name, shape] : shapes) options.model.shapes[name] = shape;
    state.hints = sizes;
    for (const std::string& text : model_.strings) state.strings.intern(text);
    const Plan plan = source_->compile(options, state);
    return {compilations_, shapes, std::move(state.guards), plan,
            std::make_unique<api::Runner>(api::Launch::of(plan, running_), series_, &draw_)};
  }

  void keep(Variant variant) {
    for (auto [known, compiled] : std::views::zip(model_.outputs, variant.plan.model().outputs)) {
      // The shape of one variant says nothing of the others.
      std::optional<std::vector<Dim>> shape = std::move(known.shape);
      known = compiled;
      known.shape = std::move(shape);
    }
    model_.strings = variant.plan.model().strings;
    variants_.push_front(std::move(variant));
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
  std::optional<ir::RandomState> draw_;  // For all the attempts at one run, since a rank may depend on it.
  std::list<Variant> variants_;          // From the one that was used last.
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
