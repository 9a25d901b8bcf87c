#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"
#include "tilefuse/model_info.h"

namespace tilefuse::cli {

// The numbers that stand for strings in a model's tensors.
class Strings {
 public:
  explicit Strings(const ModelInfo& model) { add_known(model); }

  // A later plan of the same model may know more.
  void add_known(const ModelInfo& model) {
    for (int64_t number = 0; const std::string& text : model.strings) add(text, number++);
    for (const auto* values : {&model.inputs, &model.outputs}) {
      for (const ValueInfo& value : *values) {
        if (value.is_text) text_values_.insert(value.name);
      }
    }
  }

  // Whether the input or output of this name holds strings.
  bool are_in(const std::string& name) const { return text_values_.contains(name); }

  int64_t number_of(std::string_view text) {
    const auto known = numbers_.find(text);
    return known != numbers_.end() ? known->second : add(text, kFirstUnknownString + std::ssize(texts_));
  }

  const std::string& text_of(int64_t number) const {
    const auto known = texts_.find(number);
    if (known == texts_.end()) fail(ErrorKind::kInvalidModel, "an output mixes strings and numbers");
    return known->second;
  }

 private:
  int64_t add(std::string_view text, int64_t number) {
    texts_.emplace(number, text);
    return numbers_.emplace(text, number).first->second;
  }

  std::map<std::string, int64_t, std::less<>> numbers_;
  std::map<int64_t, std::string> texts_;
  std::set<std::string> text_values_;
};

}  // namespace tilefuse::cli
