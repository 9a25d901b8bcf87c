#include <deque>

#include "api/c/calls.h"

using namespace tilefuse;
using namespace tilefuse::api;

struct tilefuse_plan {
  explicit tilefuse_plan(Plan compiled)
      : plan(std::move(compiled)), inputs(describe(plan.inputs())), outputs(describe(plan.outputs())) {}

  std::vector<tilefuse_tensor_info> describe(const std::vector<TensorInfo>& tensors) {
    std::vector<tilefuse_tensor_info> infos;
    for (const TensorInfo& tensor : tensors) {
      auto& [sizes, formulas] = shapes.emplace_back();
      for (const Axis& axis : tensor.shape) {
        sizes.push_back(axis.size.value_or(-1));
        formulas.push_back(axis.formula.c_str());
      }
      infos.push_back({tensor.name.c_str(), std::to_underlying(tensor.type), sizes.size(), sizes.data(),
                       formulas.data()});
    }
    return infos;
  }

  Plan plan;
  std::deque<std::pair<std::vector<int64_t>, std::vector<const char*>>> shapes;  // That the infos point to.
  std::vector<tilefuse_tensor_info> inputs;
  std::vector<tilefuse_tensor_info> outputs;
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

tilefuse_status tilefuse_plan_inputs(const tilefuse_plan* plan, const tilefuse_tensor_info** inputs,
                                     size_t* count) {
  return status_of([&] { ArrayResult(inputs, count).set(not_null(plan, "the plan")->inputs); });
}

tilefuse_status tilefuse_plan_outputs(const tilefuse_plan* plan, const tilefuse_tensor_info** outputs,
                                      size_t* count) {
  return status_of([&] { ArrayResult(outputs, count).set(not_null(plan, "the plan")->outputs); });
}

void tilefuse_plan_free(tilefuse_plan* plan) { delete plan; }
