// Ops whose shape rules and kernels come from outside tilefuse.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "ir/graph/op.h"

namespace tilefuse::ir {

// A user's kernel, for one node.
class CustomKernel {
 public:
  virtual ~CustomKernel() = default;
  // The tensors are dense. Gives the number of tiles.
  virtual int64_t bind(const Evaluation& tensors) = 0;
  virtual void run(int64_t tile) const = 0;
};

struct CustomDefinition {
  std::string plugin;  // The name of the file that it came from, if any.
  Attributes defaults;
  std::function<Types(Inference& inference, const Attributes& arguments)> infer;
  std::function<std::unique_ptr<CustomKernel>(const Attributes& arguments)> make_kernel;
};

// Definitions last as long as the process. Throws if the name is taken.
void define_custom(const std::string& name, CustomDefinition definition);
const CustomDefinition* find_custom(std::string_view name);

struct Custom {
  static constexpr std::string_view kName = "Custom";
  std::string name;    // DOMAIN.TYPE
  std::string plugin;  // Only for the error message if it is not loaded.
  Attributes arguments;

  void fields(this auto& self, const auto& visit) {
    visit("name", self.name);
    visit_optional(visit, "plugin", self.plugin);
    visit("arguments", self.arguments);
  }
  Types infer(Inference& inference) const;
  void evaluate(const Evaluation& evaluation) const;

  std::unique_ptr<CustomKernel> make_kernel() const { return definition().make_kernel(arguments); }

 private:
  const CustomDefinition& definition() const;
};

}  // namespace tilefuse::ir
