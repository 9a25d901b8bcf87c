#include "frontend/guards.h"

#include <ranges>
#include <unordered_set>

#include "ir/sizes/atoms.h"
#include "tilefuse/error.h"

namespace tilefuse::frontend {
namespace {

std::map<int, std::string> symbols_in(const ir::Size& size) {
  using Atom = ir::Size::Atom;
  std::map<int, std::string> symbols;
  std::unordered_set<const Atom*> seen;
  ir::visit_atoms(
      size, [&](const Atom& atom) { return seen.contains(&atom); },
      [&](const Atom& atom) {
        seen.insert(&atom);
        if (atom.kind == Atom::Kind::kSymbol) symbols.emplace(atom.symbol, atom.name);
      });
  return symbols;
}

}  // namespace

std::optional<int64_t> evaluate(const ir::Size& size, const Hints& hints) {
  std::vector<int64_t> values(size.symbol_count());
  for (const auto& [number, name] : symbols_in(size)) {
    const auto hint = hints.find(name);
    if (hint == hints.end()) return std::nullopt;
    values[number] = hint->second;
  }
  try {
    return size.evaluate(values);
  } catch (const Error&) {
    return std::nullopt;  // It divides by zero or overflows, so such a run fails for another reason.
  }
}

std::vector<std::string> symbol_names(const ir::Size& size) {
  return std::ranges::to<std::vector>(symbols_in(size) | std::views::values);
}

}  // namespace tilefuse::frontend
