#pragma once

#include <exception>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "tilefuse/plan.h"

namespace tilefuse::cli {

// float32[batch, 384]
std::string format_type(const TensorInfo& info);
std::string format_type(const Tensor& tensor);
// batch=1, sequence=128
std::string format_dims(const Dims& dims);
// 12.3 ms
std::string format_seconds(double seconds);
// Its op, marked if it has no tuned kernel.
std::string format_op(const StepReport& step);
// Enough of the names to find a step in the model.
std::string format_nodes(std::span<const std::string> nodes);

std::string_view message_of(const std::exception& error);
// Prints an error, and gives the exit status for it.
int complain(std::string_view message);

// Columns of text, each as wide as its widest cell. A column with no text under its heading is left out.
class Table {
 public:
  // A heading that starts with '>' makes its column right-aligned.
  explicit Table(std::vector<std::string> headings) : rows_{std::move(headings)} {}

  void add(std::vector<std::string> row) { rows_.push_back(std::move(row)); }
  // An indented line under the last row, which has no say in the widths.
  void add_note(std::string note) { notes_[rows_.size() - 1] = std::move(note); }
  void print() const;

 private:
  std::vector<std::vector<std::string>> rows_;
  std::map<size_t, std::string> notes_;
};

}  // namespace tilefuse::cli
