// The atoms of sizes are interned, so a formula is a graph in which each subformula exists once. Written out
// as a tree it may be exponentially longer, and it may be as deep as the model, so nothing here recurses into
// it.
#pragma once

#include <functional>

#include "ir/sizes/size.h"

namespace tilefuse::ir {

using SharedAtom = std::shared_ptr<const Size::Atom>;

// The one atom with these contents. Fills in its depth, weight and hash.
SharedAtom intern(Size::Atom atom);

// Visits the atoms of a size that are not yet done, each after those of its operands. A visit must make its
// atom done.
void visit_atoms(const Size& size, const std::function<bool(const Size::Atom&)>& is_done,
                 const std::function<void(const Size::Atom&)>& visit);

}  // namespace tilefuse::ir
