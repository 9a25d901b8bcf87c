// A route takes one token to one of its experts. The rows of a mixture are [tokens, routes or 1, 1, width].
#pragma once

#include <map>

#include "passes/driver/rewriter.h"

namespace tilefuse::passes {

// Whether a value is computed from constants alone, and by few nodes.
bool is_weight(const ir::Value& value);

// Rewrites what each expert does to its own rows, into what is done to each route.
class Router {
 public:
  // `choices` is int64[tokens, routes].
  Router(Match& match, ir::Value* choices) : match_(match), choices_(choices) {}

  // A list has a value for each expert, [rows, width], or one for all, [experts, rows, width]. This one holds
  // their input, which is rows of `tokens`.
  void start_from(const ir::Values& rows, ir::Value* tokens);
  // The sum of each token's routes, weighted by `shares`, in the form of the match's root. It declines unless
  // the experts reach these results by the same products and elementwise ops.
  ir::Value* mix(const ir::Values& results, ir::Value* shares);

 private:
  ir::Value* routed(const ir::Values& values);
  ir::Value* routed_node(const ir::Values& values);
  ir::Value* routed_parameter(const ir::Values& values);
  ir::Value* stacked(const ir::Values& values, const ir::Shape& each);

  Match& match_;
  ir::Value* choices_;
  std::map<ir::Values, ir::Value*> routed_;
};

}  // namespace tilefuse::passes
