#include "backend/cpu/leading_sums.h"

#include <algorithm>
#include <optional>

#include "backend/cpu/simd/packed.h"

namespace tilefuse::cpu {
namespace {

using Kind = ir::Instruction::Kind;

struct Sum {
  ir::Register result;
  ir::Register product;
  int addend;
};

// The only reader of the product, if it adds a side input in float32.
std::optional<Sum> first_sum(std::span<const ir::Instruction> all) {
  const auto is_product = [&](ir::Register one) {
    return all[one].kind == Kind::kInput && all[one].input == 0;
  };
  const auto reads_product = [&](const ir::Instruction& one) {
    return std::ranges::any_of(one.operands(), is_product);
  };
  if (std::ranges::count_if(all, reads_product) != 1) return std::nullopt;
  const auto reader = std::ranges::find_if(all, reads_product);
  if (reader->function != ir::Function::kAdd || reader->type != ElementType::kFloat32) return std::nullopt;

  const int side = is_product(reader->arguments[0]) ? 1 : 0;
  const ir::Instruction& other = all[reader->arguments[side]];
  if (other.kind != Kind::kInput || other.input == 0) return std::nullopt;
  return Sum{static_cast<ir::Register>(reader - all.begin()), reader->arguments[1 - side], other.input};
}

}  // namespace

LeadingSums::LeadingSums(const ir::Program& epilogue) : rest(epilogue) {
  while (addends.size() < Delivery::kMostAddends) {
    const std::optional<Sum> sum = first_sum(rest.instructions());
    if (!sum) break;
    addends.push_back(sum->addend);
    rest = rest.bypassing(sum->result, sum->product);
  }
}

}  // namespace tilefuse::cpu
