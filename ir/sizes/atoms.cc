#include "ir/sizes/atoms.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "support/hash.h"

namespace tilefuse::ir {
namespace {

using Atom = Size::Atom;

// Stricter than ==, which does not look at the names of symbols.
bool are_identical(const Size& a, const Size& b) {
  return a.constant_term() == b.constant_term() &&
         std::ranges::equal(a.terms(), b.terms(), [](const Size::Term& x, const Size::Term& y) {
           return x.coefficient == y.coefficient && x.factors == y.factors;
         });
}

// It holds no atom alive, and is never destroyed, since a static Size may outlast it.
class AtomTable {
 public:
  static AtomTable& instance() {
    static AtomTable& table = *new AtomTable;
    return table;
  }

  // The caller frees a candidate that is not needed, since its deleter takes the lock.
  SharedAtom intern(const std::shared_ptr<Atom>& candidate) {
    const std::scoped_lock lock(mutex_);
    for (auto [entry, end] = entries_.equal_range(candidate->hash); entry != end; ++entry) {
      const Atom& atom = *entry->second.atom;
      if (std::tie(atom.kind, atom.symbol, atom.name) !=
              std::tie(candidate->kind, candidate->symbol, candidate->name) ||
          !std::ranges::equal(atom.operands, candidate->operands, are_identical))
        continue;
      if (SharedAtom alive = entry->second.owner.lock()) return alive;
    }
    entries_.emplace(candidate->hash, Entry{candidate.get(), candidate});
    candidate->serial = ++atom_count_;
    return candidate;
  }

  void forget(const Atom* atom) {
    const std::scoped_lock lock(mutex_);
    const auto [first, last] = entries_.equal_range(atom->hash);
    entries_.erase(std::find_if(first, last, [&](const auto& entry) { return entry.second.atom == atom; }));
  }

 private:
  struct Entry {
    const Atom* atom;  // Valid while it is listed, even if it has expired.
    std::weak_ptr<const Atom> owner;
  };

  AtomTable() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  std::unordered_multimap<uint64_t, Entry> entries_;
  uint64_t atom_count_ = 0;
};

}  // namespace

SharedAtom intern(Atom atom) {
  atom.hash = hash_combine(hash_combine(hash_text(atom.name), static_cast<uint64_t>(atom.kind)), atom.symbol);
  for (const Size& operand : atom.operands) {
    atom.weight = std::min(atom.weight + operand.weight(), Size::kHeaviest);
    atom.depth = std::max(atom.depth, operand.depth() + 1);
    atom.symbol_count = std::max(atom.symbol_count, operand.symbol_count());
    atom.hash = hash_combine(atom.hash, operand.hash());
  }
  const std::shared_ptr<Atom> candidate(new Atom(std::move(atom)), [](const Atom* dead) {
    if (dead->serial != 0) AtomTable::instance().forget(dead);
    free_dag_node(dead);
  });
  return AtomTable::instance().intern(candidate);
}

void visit_atoms(const Size& size, const std::function<bool(const Atom&)>& is_done,
                 const std::function<void(const Atom&)>& visit) {
  struct Task {
    const Atom* atom;
    bool has_operands_done;
  };
  std::vector<Task> tasks;
  const auto enter = [&](const Size& formula) {
    for (const Size::Term& term : formula.terms()) {
      for (const SharedAtom& factor : term.factors) tasks.push_back({factor.get(), false});
    }
  };
  for (enter(size); !tasks.empty();) {
    const auto [atom, has_operands_done] = tasks.back();
    tasks.pop_back();
    if (is_done(*atom)) continue;
    if (has_operands_done) {
      visit(*atom);
    } else {
      tasks.push_back({atom, true});
      std::ranges::for_each(atom->operands, enter);
    }
  }
}

}  // namespace tilefuse::ir
