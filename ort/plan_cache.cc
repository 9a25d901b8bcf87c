#include "ort/plan_cache.h"

#define XXH_STATIC_LINKING_ONLY
#include <dlfcn.h>
#include <fmt/format.h>
#include <xxhash.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <ranges>

namespace tilefuse::ort {
namespace {

namespace fs = std::filesystem;

class LivePlans {
 public:
  static LivePlans& instance() {
    static LivePlans plans;
    return plans;
  }

  PlanCache::SharedPlan find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = plans_.find(key);
    return found == plans_.end() ? nullptr : found->second.lock();
  }

  PlanCache::SharedPlan add(const std::string& key, const Plan& plan) {
    auto shared = std::make_shared<const Plan>(plan);
    const std::scoped_lock lock(mutex_);
    std::erase_if(plans_, [](const auto& entry) { return entry.second.expired(); });
    plans_[key] = shared;
    return shared;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const Plan>> plans_;
};

// Any other build of the compiler may make a better plan, even under the same version.
std::string compiler_identity() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&newest_opset), &library);
  std::error_code ignored;
  return fmt::format("{} {}", fs::file_size(library.dli_fname, ignored),
                     fs::last_write_time(library.dli_fname, ignored).time_since_epoch().count());
}

}  // namespace

std::string PlanCache::key_of(const Submodel& model) const {
  static const std::string compiler = compiler_identity();
  XXH3_state_t state;
  XXH3_128bits_reset(&state);
  const auto add = [&](std::span<const std::byte> bytes) {
    const uint64_t size = bytes.size();
    XXH3_128bits_update(&state, &size, sizeof size);
    XXH3_128bits_update(&state, bytes.data(), size);
  };
  for (const std::string* text : {&compiler, &options_.compile_text, &model.serialized})
    add(std::as_bytes(std::span(*text)));
  for (const Tensor& weight : std::views::values(model.options.data_files)) add(weight.bytes());
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return fmt::format("{:016x}{:016x}.plan", hash.high64, hash.low64);
}

PlanCache::SharedPlan PlanCache::find(const std::string& key) const {
  if (SharedPlan live = LivePlans::instance().find(key)) {
    log(logger_, "shares a plan with another session");
    std::error_code ignored;
    if (!options_.cache_folder.empty() && !fs::exists(options_.cache_folder / key, ignored)) save(key, *live);
    return live;
  }
  if (options_.cache_folder.empty()) return nullptr;
  try {
    const Plan plan = Plan::load(options_.cache_folder / key, {.verify_weights = true});
    log(logger_, "loads a cached plan");
    return LivePlans::instance().add(key, plan);
  } catch (const Error& error) {
    log(logger_, fmt::format("has no cached plan: {}", error.what()));
    return nullptr;
  }
}

PlanCache::SharedPlan PlanCache::add(const std::string& key, const Plan& plan) const {
  if (!options_.cache_folder.empty()) save(key, plan);
  return LivePlans::instance().add(key, plan);
}

void PlanCache::save(const std::string& key, const Plan& plan) const {
  try {
    fs::create_directories(options_.cache_folder);
    plan.save(options_.cache_folder / key);
  } catch (const std::runtime_error& error) {
    log(logger_, fmt::format("cannot cache a plan: {}", error.what()), ORT_LOGGING_LEVEL_WARNING);
  }
}

}  // namespace tilefuse::ort
