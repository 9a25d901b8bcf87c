#include "passes/paging/tables.h"

#include <algorithm>

namespace tilefuse::passes {

Tables::Line Tables::scan(int64_t length, const std::function<Element(int64_t)>& element_at) {
  Cells none;
  Line line;
  for (int64_t position = 0; position < length; ++position) {
    const Element element = element_at(position);
    if (!line.empty()) {
      Progression& open = line.back();
      const std::optional<Affine> start = open.start.whole();
      const std::optional<Affine> next = element.whole();
      const bool may_count = start && next && element.type() != ElementType::kBool;
      if (may_count && open.first == open.last) open.step = (*next - *start).constant_term();
      if (may_count ? *next == *start + open.step * (position - open.first)
                    : open.step == 0 && element.is_same(none, open.start)) {
        open.last = position;
        continue;
      }
    }
    line.push_back({position, position, element, 0});
  }
  return line;
}

Tables::Line Tables::scan_diagonals(const ir::TensorView& matrix) {
  const int64_t rows = matrix.shape[0];
  const int64_t columns = matrix.shape[1];
  const auto corner = [&](int64_t start) {
    return matrix.narrowed(0, start, rows - 1).narrowed(1, start, columns - 1);
  };
  if (!ir::are_same_matrix(corner(0), corner(1))) return {};
  return scan(rows + columns - 1, [&](int64_t position) {
    const int64_t diagonal = position - (rows - 1);
    return Element(matrix.type,
                   matrix.get({std::max<int64_t>(-diagonal, 0), std::max<int64_t>(diagonal, 0)}));
  });
}

Element Tables::look_up(Cells& cells, const Line& line, const Affine& position) {
  const Progression& found = *std::ranges::lower_bound(line, cells.sample(position), {}, &Progression::last);
  cells.at_most(found.first, position);
  cells.at_most(position, found.last);
  if (found.step == 0) return found.start;
  return Element::of(cells, found.start.type(), found.start.number() + (position - found.first) * found.step);
}

Element Tables::look_up(Cells& cells, const ir::Tensor& table, Index index) {
  int64_t offset = 0;
  std::vector<size_t> axes;
  const auto fix = [&](size_t axis) {
    offset += static_cast<int64_t>(cells.pin(index[axis])) * table.strides[axis];
  };
  for (size_t axis = 0; axis < index.size(); ++axis) {
    if (!cells.at_most(0, index[axis]) || cells.at_most(table.shape[axis], index[axis]))
      throw StepFails("it reads past the end of a table");
    if (table.strides[axis] == 0 || table.shape[axis] == 1) continue;
    index[axis] = cells.simplified(index[axis]);
    index[axis].constant() ? fix(axis) : axes.push_back(axis);
  }

  // Pins axes, the outermost variable first, until a line or a matrix of diagonals is left.
  std::ranges::stable_sort(axes, {}, [&](size_t axis) { return index[axis].depth(); });
  for (; !axes.empty(); fix(axes.front()), axes.erase(axes.begin())) {
    if (axes.size() > 2) continue;
    const auto [cached, is_new] = lines_.try_emplace({&table, offset, axes});
    Line& line = cached->second;
    const size_t row = axes.front();
    const size_t column = axes.back();
    ir::TensorView part = table.moved(offset);
    part.shape = {table.shape[row], table.shape[column]};
    part.strides = {table.strides[row], table.strides[column]};
    if (axes.size() == 1) {
      if (is_new) line = scan(part.shape[0], [&](int64_t at) { return Element(part.type, part.get({at})); });
      return look_up(cells, line, index[column]);
    }
    if (is_new) line = scan_diagonals(part);
    if (!line.empty()) return look_up(cells, line, index[column] - index[row] + table.shape[row] - 1);
  }
  return {table.type, table.moved(offset).get({})};
}

}  // namespace tilefuse::passes
