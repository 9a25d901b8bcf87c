#pragma once

#include "passes/paging/decoder.h"
#include "passes/paging/tables.h"

namespace tilefuse::passes {

// One step of a decoder, run symbolically: a sequence with no padding has `past` positions and gains `added`.
// It gives the sizes, and the elements of the values that depend on no token. It lasts for one cell.
class Step {
 public:
  Step(const Decoder& decoder, Tables& tables, Cells& cells, const Affine& past, const Affine& added,
       const Affine& source, Irregular irregular = Irregular::kPinned)
      : decoder_(decoder),
        tables_(tables),
        cells_(cells),
        past_(past),
        added_(added),
        source_(source),
        irregular_(irregular) {}

  Step keeping_terms() const { return {decoder_, tables_, cells_, past_, added_, source_, Irregular::kKept}; }
  Irregular irregular() const { return irregular_; }

  Cells& cells() const { return cells_; }
  const Affine& past() const { return past_; }
  const Affine& added() const { return added_; }

  Affine size(const ir::Size& size);
  Index shape(const ir::Value* value);
  bool passes(const ir::Check& check);

  // Throws Unproved for an op that it cannot follow.
  Element element(const ir::Value* value, const Index& index);
  // The element that NumPy's broadcasting puts at `index` of the shape `whole`.
  Element broadcast_element(const ir::Value* value, const ir::Shape& whole, const Index& index);
  // The position that an index names in an axis of `length`. Throws StepFails if there is none.
  Affine resolve_index(const Element& index, const Affine& length);

  // As Cells::sweep. Elements may be asked for inside no other sweep.
  void sweep(const Affine& first, const Affine& last, const std::function<void(const Affine&)>& body);
  void for_each_index(const Index& shape, const std::function<void(const Index&)>& body,
                      const Index& prefix = {});

 private:
  // Sizes are polynomials in the cell's variables until their products have had the chance to cancel.
  ir::Size polynomial_of(const ir::Size& size);
  ir::Size polynomial_of(const ir::Size::Atom& atom);
  Affine linearized(const ir::Size& polynomial);

  const Decoder& decoder_;
  Tables& tables_;
  Cells& cells_;
  Affine past_;
  Affine added_;
  Affine source_;
  Irregular irregular_;
  std::map<ir::Size, Affine> sizes_;
  std::map<const ir::Size::Atom*, ir::Size> atoms_;
  std::map<std::pair<const ir::Value*, Index>, Element> elements_;
  int depth_ = 0;
};

// The rule for each op: an element of the node's result, from elements of its inputs.
Element element_of_result(Step& step, const ir::Node& node, const Index& index);

}  // namespace tilefuse::passes
