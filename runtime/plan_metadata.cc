#include "runtime/plan_metadata.h"

#include <map>
#include <ranges>
#include <set>

#include "ir/sizes/atoms.h"
#include "runtime/model_metadata.h"
#include "runtime/plan.pb.h"
#include "runtime/plan_builder.h"
#include "support/error.h"

namespace tilefuse::runtime {
namespace {

using AtomKind = ir::Size::Atom::Kind;
using InstructionKind = ir::Instruction::Kind;
using Relation = ir::Check::Relation;

// The file's numbers index these tables, so the IR may renumber its enumerations.
constexpr std::array kAtomKinds{AtomKind::kSymbol, AtomKind::kFloorDiv, AtomKind::kMin, AtomKind::kMax,
                                AtomKind::kBroadcast};
constexpr std::array kRelations{Relation::kEqual, Relation::kAtMost, Relation::kBroadcastable};

template <class Stored>
Stored number_in(const auto& table, auto value) {
  return static_cast<Stored>(std::ranges::find(table, value) - table.begin());
}

const auto& at(const auto& table, uint64_t index) {
  if (index >= table.size()) fail(ErrorKind::kInvalidPlan, "an index, {}, is out of range", index);
  return table[index];
}

template <class Enumeration>
Enumeration parsed(std::string_view name) {
  Enumeration value;
  ir::parse(name, value);
  return value;
}

class Encoder {
 public:
  schema::Plan encode(const Plan& plan, const WeightOffset& offset_of) && {
    message_.set_target(plan.target);
    signature(plan);
    for (const Weight& source : plan.weights) weight(source, offset_of(source), *message_.add_weights());
    for (const Step& source : plan.steps) step(source, offset_of, *message_.add_steps());
    message_.set_name(plan.name);
    for (const Plan& entry : plan.entries) *message_.add_entries() = Encoder().encode(entry, offset_of);
    return std::move(message_);
  }

 private:
  uint32_t size(const ir::Size& source) {
    if (const auto known = sizes_.find(source); known != sizes_.end()) return known->second;
    // From the innermost operands out, so that no recursion goes deep.
    ir::visit_atoms(
        source, [&](const ir::Size::Atom& atom) { return written_atoms_.contains(&atom); },
        [&](const ir::Size::Atom& atom) {
          for (const ir::Size& operand : atom.operands) size(operand);
          written_atoms_.insert(&atom);
        });
    schema::Size encoded;
    encoded.set_constant(source.constant_term());
    for (const ir::Size::Term& source_term : source.terms()) {
      schema::Term& term = *encoded.add_terms();
      term.set_coefficient(source_term.coefficient);
      for (const auto& atom : source_term.factors) {
        schema::Factor& factor = *term.add_factors();
        factor.set_kind(number_in<schema::Factor::Kind>(kAtomKinds, atom->kind));
        factor.set_symbol(atom->symbol);
        for (const ir::Size& operand : atom->operands) factor.add_operands(size(operand));
      }
    }
    *message_.add_sizes() = std::move(encoded);
    return sizes_[source] = message_.sizes_size() - 1;
  }

  void type(const ir::Type& source, schema::Input& target) {
    target.set_element_type(name_of(source.element));
    for (const ir::Size& axis : source.shape) target.add_shape(size(axis));
  }

  void signature(const Plan& plan) {
    for (const std::string& symbol : plan.signature.symbols) message_.add_symbols(symbol);
    for (const ir::Port& port : plan.signature.inputs) {
      schema::Input& input = *message_.add_inputs();
      input.set_name(port.name);
      type(port.type, input);
    }
    for (const ir::Check& source : plan.signature.checks.all()) {
      schema::Check& check = *message_.add_checks();
      check.set_relation(number_in<schema::Check::Relation>(kRelations, source.relation));
      check.set_left(size(source.left));
      check.set_right(size(source.right));
      check.set_complaint(source.complaint);
    }
    for (size_t i = 0; i < plan.outputs.size(); ++i) {
      schema::Output& output = *message_.add_outputs();
      output.set_name(plan.signature.outputs[i].name);
      output.set_value(plan.outputs[i]);
    }
  }

  static void weight(const Weight& source, uint64_t offset, schema::Weight& target) {
    target.set_element_type(name_of(source.type));
    target.mutable_shape()->Add(source.shape.begin(), source.shape.end());
    target.set_layout(source.layout);
    target.set_offset(offset);
    target.set_length(source.data.bytes.size());
  }

  static void value(int64_t source, schema::Attribute& target) { target.set_integer(source); }
  static void value(double source, schema::Attribute& target) { target.set_real(source); }
  static void value(const std::string& source, schema::Attribute& target) { target.set_word(source); }
  static void value(const ir::Axes& source, schema::Attribute& target) {
    target.mutable_integers()->mutable_values()->Add(source.begin(), source.end());
  }
  static void value(const ir::Reals& source, schema::Attribute& target) {
    target.mutable_reals()->mutable_values()->Add(source.begin(), source.end());
  }
  void value(const ir::Attributes& source, schema::Attribute& target) {
    attributes(source, *target.mutable_attributes()->mutable_values());
  }
  void value(const ir::Size& source, schema::Attribute& target) { target.set_size(size(source)); }
  void value(const ir::Shape& source, schema::Attribute& target) {
    schema::Attribute::Sizes& sizes = *target.mutable_sizes();
    for (const ir::Size& axis : source) sizes.add_values(size(axis));
  }
  void value(const ir::Types& source, schema::Attribute& target) {
    schema::Attribute::Types& types = *target.mutable_types();
    for (const ir::Type& one : source) type(one, *types.add_values());
  }
  static void value(const ir::Program& source, schema::Attribute& target) {
    schema::Program& program = *target.mutable_program();
    for (const ir::Instruction& original : source.instructions()) {
      schema::Instruction& instruction = *program.add_instructions();
      instruction.set_element_type(name_of(original.type));
      switch (original.kind) {
        case InstructionKind::kInput: instruction.set_input(original.input); break;
        case InstructionKind::kLiteral: instruction.set_literal(original.literal); break;
        case InstructionKind::kApply: instruction.set_function(format_as(original.function)); break;
      }
      for (const ir::Register operand : original.operands()) instruction.add_operands(operand);
    }
  }

  void attributes(const ir::Attributes& sources,
                  google::protobuf::RepeatedPtrField<schema::Attribute>& targets) {
    for (const ir::Attribute& source : sources) {
      schema::Attribute& target = *targets.Add();
      target.set_name(source.name);
      std::visit([&](const auto& held) { value(held, target); }, source.value);
    }
  }

  void step(const Step& source, const WeightOffset& offset_of, schema::Step& target) {
    target.set_op(source.op.name());
    attributes(source.op.attributes(), *target.mutable_attributes());
    target.mutable_inputs()->Add(source.inputs.begin(), source.inputs.end());
    for (const auto& [buffer, axis_order] : source.destinations) {
      schema::Destination& destination = *target.add_destinations();
      buffer.kind == Buffer::Kind::kSlot ? destination.set_slot(buffer.index)
                                         : destination.set_output(buffer.index);
      destination.mutable_axis_order()->Add(axis_order.begin(), axis_order.end());
    }
    for (const std::string& node : source.nodes.names()) target.add_nodes(node);
    target.set_k_splits(source.tuning.k_splits);
    target.set_tile_rows(source.tuning.tile_rows);
    target.set_tile_columns(source.tuning.tile_columns);
    target.set_tile_depth(source.tuning.tile_depth);
    target.set_turns(source.tuning.turns);
    target.set_allows_tf32(source.tuning.allows_tf32);
    target.set_uses_winograd(source.tuning.uses_winograd);
    target.set_is_inlinable(source.tuning.is_inlinable);
    target.set_on_device(source.is_on_device);
    for (const Plan& body : source.bodies) *target.add_bodies() = Encoder().encode(body, offset_of);
  }

  schema::Plan message_;
  std::map<ir::Size, uint32_t> sizes_;
  std::set<const ir::Size::Atom*> written_atoms_;
};

class Decoder {
 public:
  Plan decode(const schema::Plan& message, const SharedBytes& weights, const Device& device) {
    PlanBuilder builder(device, signature(message));
    for (const schema::Weight& source : message.weights()) builder.add_weight(weight(source, weights));
    for (const schema::Step& source : message.steps()) {
      Step decoded = step(source);
      for (const schema::Plan& body : source.bodies())
        decoded.bodies.push_back(Decoder().decode(body, weights, device));
      builder.add_step(std::move(decoded));
    }
    for (const schema::Output& output : message.outputs()) builder.add_output(output.name(), output.value());
    Plan plan = std::move(builder).finish();
    plan.name = message.name();
    for (const schema::Plan& entry : message.entries())
      plan.entries.push_back(Decoder().decode(entry, weights, device));
    return plan;
  }

 private:
  ir::Size factor(const schema::Factor& source) const {
    const AtomKind kind = at(kAtomKinds, source.kind());
    if (kind == AtomKind::kSymbol) return at(symbols_, source.symbol());
    const auto combine = kind == AtomKind::kFloorDiv ? ir::floor_div
                         : kind == AtomKind::kMin    ? ir::min
                         : kind == AtomKind::kMax    ? ir::max
                                                     : ir::broadcast;
    const ir::Shape operands = shape(source.operands());
    ir::Size result = at(operands, 0);
    if (kind == AtomKind::kMin && operands.size() == 1) return ir::bracketed(result);
    for (const ir::Size& operand : std::span(operands).subspan(1)) result = combine(result, operand);
    return result;
  }

  ir::Size size(const schema::Size& source) const {
    std::vector<ir::Size> terms{source.constant()};
    for (const schema::Term& term : source.terms()) {
      ir::Size& product = terms.emplace_back(term.coefficient());
      for (const schema::Factor& next : term.factors()) product = product * factor(next);
    }
    return ir::sum(terms);
  }

  ir::Shape shape(const google::protobuf::RepeatedField<uint32_t>& indices) const {
    ir::Shape result;
    for (const uint32_t index : indices) result.push_back(at(sizes_, index));
    return result;
  }

  ir::Type type(const schema::Input& source) const {
    return {parsed<ElementType>(source.element_type()), shape(source.shape())};
  }

  ir::Signature signature(const schema::Plan& message) {
    ir::Signature result;
    for (const std::string& name : message.symbols()) symbols_.push_back(result.add_symbol(name));
    for (const schema::Size& source : message.sizes()) sizes_.push_back(size(source));
    for (const schema::Input& input : message.inputs()) result.inputs.push_back({input.name(), type(input)});
    for (const schema::Check& check : message.checks()) {
      result.checks.add({at(kRelations, check.relation()), at(sizes_, check.left()),
                         at(sizes_, check.right()), check.complaint()});
    }
    return result;
  }

  static Weight weight(const schema::Weight& source, const SharedBytes& weights) {
    const uint64_t available = weights.bytes.size();
    if (source.offset() % kAlignment != 0 || source.offset() > available ||
        source.length() > available - source.offset()) {
      fail(ErrorKind::kInvalidPlan, "a weight is misaligned, or lies outside the file");
    }
    return {parsed<ElementType>(source.element_type()),
            ir::Extents(std::ranges::to<std::vector>(source.shape())), source.layout(),
            weights.slice(source.offset(), source.length())};
  }

  static ir::Program program(const schema::Program& source) {
    ir::Program result;
    for (const schema::Instruction& instruction : source.instructions()) {
      const auto type = parsed<ElementType>(instruction.element_type());
      if (instruction.has_input()) {
        result.input(static_cast<int>(instruction.input()), type);
      } else if (instruction.has_literal()) {
        result.literal(instruction.literal(), type);
      } else {
        result.apply(parsed<ir::Function>(instruction.function()),
                     std::ranges::to<std::vector>(instruction.operands()), type);
      }
    }
    return result;
  }

  ir::Attribute::Value value(const schema::Attribute& source) const {
    switch (source.value_case()) {
      case schema::Attribute::kInteger: return source.integer();
      case schema::Attribute::kReal: return source.real();
      case schema::Attribute::kWord: return source.word();
      case schema::Attribute::kIntegers: return std::ranges::to<std::vector>(source.integers().values());
      case schema::Attribute::kSize: return at(sizes_, source.size());
      case schema::Attribute::kSizes: return shape(source.sizes().values());
      case schema::Attribute::kProgram: return program(source.program());
      case schema::Attribute::kTypes: {
        ir::Types types;
        for (const schema::Input& one : source.types().values()) types.push_back(type(one));
        return types;
      }
      case schema::Attribute::kReals: return std::ranges::to<std::vector>(source.reals().values());
      case schema::Attribute::kAttributes: return attributes(source.attributes().values());
      default: ir::refuse_attribute(source.name());
    }
  }

  ir::Attributes attributes(const google::protobuf::RepeatedPtrField<schema::Attribute>& sources) const {
    ir::Attributes all;
    for (const schema::Attribute& source : sources) all.push_back({source.name(), value(source)});
    return all;
  }

  Step step(const schema::Step& source) const {
    std::vector<Destination> destinations;
    for (const schema::Destination& destination : source.destinations()) {
      const Buffer buffer = destination.has_output() ? Buffer{Buffer::Kind::kOutput, destination.output()}
                                                     : Buffer{Buffer::Kind::kSlot, destination.slot()};
      destinations.push_back({buffer, std::ranges::to<std::vector>(destination.axis_order())});
    }
    return {ir::make_op(source.op(), attributes(source.attributes())),
            std::ranges::to<std::vector>(source.inputs()),
            std::move(destinations),
            ir::Origins(std::ranges::to<std::vector>(source.nodes())),
            Tuning{source.k_splits(), source.tile_rows(), source.tile_columns(), source.tile_depth(),
                   source.turns(), source.allows_tf32(), source.uses_winograd(), source.is_inlinable()},
            source.on_device()};
  }

  std::vector<ir::Size> symbols_;
  std::vector<ir::Size> sizes_;
};

schema::Plan parse_plan(std::string_view bytes) {
  schema::Plan message;
  if (!message.ParseFromString(bytes)) fail(ErrorKind::kInvalidPlan, "its metadata cannot be parsed");
  return message;
}

}  // namespace

std::string encode_metadata(const Shards& shards, const ModelInfo& model, const WeightOffset& offset_of,
                            std::span<const uint64_t> block_checksums) {
  schema::Plan message = Encoder().encode(shards.front(), offset_of);
  for (const Plan& plan : shards | std::views::drop(1))
    message.add_other_ranks(Encoder().encode(plan, offset_of).SerializeAsString());
  message.mutable_block_checksums()->Add(block_checksums.begin(), block_checksums.end());
  encode_model(model, *message.mutable_model());
  return message.SerializeAsString();
}

Metadata decode_metadata(std::string_view metadata, const SharedBytes& weights,
                         const DeviceFinder& find_device) {
  const schema::Plan message = parse_plan(metadata);
  if (message.other_ranks_size() >= kMaxShards) fail(ErrorKind::kInvalidPlan, "it has too many ranks");
  const Device& device = find_device(message.target());
  Shards shards;
  shards.push_back(Decoder().decode(message, weights, device));
  for (const std::string& other : message.other_ranks())
    shards.push_back(Decoder().decode(parse_plan(other), weights, device));
  check_shards(shards);
  ModelInfo model = decode_model(message.model(), shards.front());
  return {std::move(shards), std::move(model), std::ranges::to<std::vector>(message.block_checksums())};
}

}  // namespace tilefuse::runtime
