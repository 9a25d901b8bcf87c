#include <deque>

#include "api/c/calls.h"

using namespace tilefuse;
using namespace tilefuse::api;

struct tilefuse_plan {
  // An info, and what it points to.
  struct Port {
    std::vector<int64_t> sizes;
    std::vector<const char*> formulas;
    tilefuse_tensor_info info;
  };

  explicit tilefuse_plan(Plan compiled)
      : plan(std::move(compiled)), inputs(describe(plan.inputs())), outputs(describe(plan.outputs())) {
    for (const std::string& text : plan.model().strings) strings.push_back(text.c_str());
  }

  std::vector<const tilefuse_tensor_info*> describe(const std::vector<TensorInfo>& tensors) {
    std::vector<const tilefuse_tensor_info*> infos;
    for (const TensorInfo& tensor : tensors) {
      auto& [sizes, formulas, info] = ports.emplace_back();
      for (const Axis& axis : tensor.shape) {
        sizes.push_back(axis.size.value_or(-1));
        formulas.push_back(axis.formula.c_str());
      }
      info = {tensor.name.c_str(), std::to_underlying(tensor.type),
              sizes.size(),        sizes.data(),
              formulas.data(),     tensor.is_updated};
      infos.push_back(&info);
    }
    return infos;
  }

  Plan plan;
  std::deque<Port> ports;
  std::vector<const tilefuse_tensor_info*> inputs;
  std::vector<const tilefuse_tensor_info*> outputs;
  std::vector<const char*> strings;
};

tilefuse_plan* api::new_handle(const Plan& plan) { return new tilefuse_plan(plan); }
const Plan& api::plan_of(const tilefuse_plan* handle) { return not_null(handle, "the plan")->plan; }

tilefuse_status tilefuse_plan_load(const char* path, const tilefuse_option* options, tilefuse_plan** plan) {
  return status_of([&] {
    LoadOptions loading;
    read_options(options, {{"verify_weights", flag_into(loading.verify_weights)}});
    not_null(plan, "the result");
    *plan = new_handle(Plan::load(not_null(path, "the path"), loading));
  });
}

tilefuse_status tilefuse_plan_save(const tilefuse_plan* plan, const char* path) {
  return status_of([&] { plan_of(plan).save(not_null(path, "the path")); });
}

tilefuse_status tilefuse_plan_inputs(const tilefuse_plan* plan, const tilefuse_tensor_info* const** inputs,
                                     size_t* count) {
  return status_of([&] { ArrayResult(inputs, count).set(not_null(plan, "the plan")->inputs); });
}

tilefuse_status tilefuse_plan_outputs(const tilefuse_plan* plan, const tilefuse_tensor_info* const** outputs,
                                      size_t* count) {
  return status_of([&] { ArrayResult(outputs, count).set(not_null(plan, "the plan")->outputs); });
}

tilefuse_status tilefuse_plan_metadata(const tilefuse_plan* plan, const char* key, const char** value) {
  return status_of([&] {
    const auto& metadata = plan_of(plan).model().metadata;
    const auto entry = metadata.find(not_null(key, "the key"));
    *not_null(value, "the result") = entry == metadata.end() ? nullptr : entry->second.c_str();
  });
}

tilefuse_status tilefuse_plan_strings(const tilefuse_plan* plan, const char* const** strings, size_t* count) {
  return status_of([&] { ArrayResult(strings, count).set(not_null(plan, "the plan")->strings); });
}

void tilefuse_plan_free(tilefuse_plan* plan) { delete plan; }
