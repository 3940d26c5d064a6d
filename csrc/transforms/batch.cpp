#include "transforms/batch.h"

#include <functional>
#include <limits>

#include "support/error.h"

namespace tx::batching {
namespace {

using Flags = std::vector<bool>;

bool is_masked(const Node& loop) { return loop.as<attr::Loop>().is_masked; }

Values values_of(const Operands& operands) {
  Values values;
  for (const Operand& operand : operands) values.push_back(operand.value);
  return values;
}

// Which values differ between lanes.
class Analysis {
 public:
  explicit Analysis(const ValueMap<Operand>& known) : known_(known) {}

  // The carries that do, and whether the test does. Lanes that are still in a loop have taken the same number of steps,
  // so they share a counter even then.
  std::pair<Flags, bool> of_loop(const Node& loop) {
    Flags carries;
    for (size_t k = 0; k < loop.arguments.size(); ++k) carries.push_back(differs(loop.operands[k]));
    const size_t count = carries.size() - is_masked(loop);
    if (is_masked(loop)) {
      carries[count - 1] = std::ranges::any_of(loop.operands, [&](const Value& x) { return differs(x); });
      carries[count] = false;
    }
    for (;;) {
      const Flags before = carries;
      for (size_t k = 0; k < carries.size(); ++k) found_[loop.arguments[k]] = carries[k];
      const bool test = of_region(loop.regions[0])[0];
      const Flags next = of_region(loop.regions[1]);
      for (size_t k = 0; k < count; ++k) {
        const bool may_be_shared =
            loop.types[k] == Type{DType::Int64, {}} || loop.regions[1].results[k] == loop.arguments[k];
        carries[k] = carries[k] || next[k] || (test && !may_be_shared);
      }
      if (carries == before) return {carries, test};
    }
  }

  Flags of_node(const Node& node) {
    if (node.op == Op::While) {
      auto [results, test] = of_loop(node);
      for (size_t k = 0; test && k < results.size(); ++k)
        results[k] = results[k] || node.regions[1].results[k] != node.arguments[k];
      return results;
    }
    if (node.op != Op::Cond) {
      return Flags(node.types.size(), std::ranges::any_of(node.operands, [&](const Value& x) { return differs(x); }));
    }
    Flags results = of_region(node.regions[0]);
    const Flags others = of_region(node.regions[1]);
    for (size_t k = 0; k < results.size(); ++k) results[k] = results[k] || others[k] || differs(node.operands[0]);
    return results;
  }

 private:
  bool differs(const Value& value) const {
    if (const auto found = found_.find(value); found != found_.end()) return found->second;
    const auto found = known_.find(value);
    return found != known_.end() && found->second.is_batched;
  }

  Flags of_region(const Region& region) {
    for (const NodePtr& node : region.nodes) {
      const Flags results = of_node(*node);
      for (int k = 0; k < std::ssize(results); ++k) found_[{node, k}] = results[k];
    }
    Flags results;
    for (const Value& result : region.results) results.push_back(differs(result));
    return results;
  }

  const ValueMap<Operand>& known_;
  ValueMap<bool> found_;
};

class Batcher {
 public:
  Batcher(Builder& builder, const Size& lanes, ValueMap<Operand>& known)
      : builder_(builder), lanes_(lanes), known_(known), rules_(builder, lanes) {}

  Operand at(const Value& value) const {
    const auto found = known_.find(value);
    return found == known_.end() ? Operand{value} : found->second;
  }

  Operands at(const Values& values) const {
    Operands operands;
    for (const Value& value : values) operands.push_back(at(value));
    return operands;
  }

  // `mask` is null where all lanes are there.
  void emit(const NodePtr& node, const Value& mask) {
    builder_.location = node->location;
    const Operands results = node->op == Op::While       ? loop(*node, mask)
                             : node->op == Op::Cond      ? cond(*node, mask)
                             : node->op == Op::Composite ? composite(*node, mask)
                             : node->op == Op::Check     ? check(*node, mask)
                                                         : plain(*node, mask);
    for (int k = 0; k < std::ssize(results); ++k) known_[{node, k}] = results[k];
  }

 private:
  Operands emit(const Region& region, const Value& mask) {
    for (const NodePtr& node : region.nodes) emit(node, mask);
    return at(region.results);
  }

  Region region_of(const std::function<Values()>& fill) {
    const Location location = builder_.location;
    builder_.open_region();
    Values results = fill();
    builder_.location = location;
    return builder_.close_region(std::move(results));
  }

  void bind(const Node& owner, const Values& values, const Flags& are_batched) {
    for (size_t k = 0; k < owner.arguments.size(); ++k) known_[owner.arguments[k]] = {values[k], are_batched[k]};
  }

  Values arguments_like(const Values& values) {
    Values arguments;
    for (const Value& value : values) arguments.push_back(builder_.argument(value.type(), builder_.depth()));
    return arguments;
  }

  Values fitted(const Operands& operands, const Flags& are_batched) {
    Values values;
    for (size_t k = 0; k < are_batched.size(); ++k)
      values.push_back(are_batched[k] ? rules_.spread(operands[k]) : operands[k].value);
    return values;
  }

  static Operands marked(const Values& values, const Flags& are_batched) {
    Operands operands;
    for (size_t k = 0; k < are_batched.size(); ++k) operands.push_back({values[k], are_batched[k]});
    return operands;
  }

  Value any(const Value& mask) {
    return builder_.emit<Op::Reduce>({mask}, {.dims = count_up(mask.type().rank()), .combiner = Op::Max});
  }
  Value within(const Value& mask, const Value& flags) {
    return mask.node ? builder_.emit(Op::And, {mask, flags}) : flags;
  }

  // Zeros unless the predicate holds.
  Values only_if(const Value& predicate, const std::function<Values()>& compute) {
    Region taken = region_of(compute);
    Region skipped = region_of([&] {
      Values zeros;
      for (const Value& result : taken.results)
        zeros.push_back(
            builder_.emit<Op::Broadcast>({builder_.constant(0, result.dtype())}, {.shape = result.shape()}));
      return zeros;
    });
    return results_of(builder_.cond(predicate, std::move(taken), std::move(skipped)));
  }

  Values copy(const Node& node, Values operands) {
    if (!node.has_effects) return {builder_.emit(node.op, std::move(operands), node.attributes)};
    return results_of(builder_.effect(node.op, std::move(operands), node.types, node.as<attr::Effect>(), node.payload));
  }

  Operands plain(const Node& node, const Value& mask) {
    const Operands operands = at(node.operands);
    if (std::ranges::none_of(operands, &Operand::is_batched)) {
      const auto once = [&] { return copy(node, values_of(operands)); };
      return marked(node.has_effects && mask.node ? only_if(any(mask), once) : once(), Flags(node.types.size()));
    }
    if (const auto result = node.has_effects ? std::nullopt : rules_.apply(node, operands)) return {{*result, true}};
    return marked(lane_by_lane(node, operands, node.has_effects ? mask : Value{}), Flags(node.types.size(), true));
  }

  Values lane_by_lane(const Node& node, const Operands& operands, const Value& mask) {
    Values initial = {builder_.integer(0)};
    for (const Type& type : node.types) {
      const attr::Broadcast all{.shape = rules_.with_lanes(type.shape)};
      initial.push_back(builder_.emit(Op::Broadcast, {builder_.constant(0, type.dtype)}, all));
    }
    if (lanes_ == 0) return {initial.begin() + 1, initial.end()};
    const Values carries = arguments_like(initial);
    const auto row_of = [&](const Value& rows, const Values& front) {
      Values values = front;
      values.push_back(carries[0]);
      values.resize(front.size() + rows.type().rank(), builder_.integer(0));
      Shape shape = rows.shape();
      shape[0] = 1;
      return std::pair{values, shape};
    };
    const auto read = [&](const Value& rows) {
      const auto [values, shape] = row_of(rows, {rows});
      const Value row = builder_.emit<Op::DynamicSlice>(values, {.shape = shape});
      return builder_.emit<Op::Reshape>({row}, {.shape = Shape(shape.begin() + 1, shape.end())});
    };
    const auto one_lane = [&] {
      Values values;
      for (const Operand& operand : operands)
        values.push_back(operand.is_batched ? read(operand.value) : operand.value);
      return copy(node, std::move(values));
    };
    Region test = region_of([&] { return Values{builder_.emit(Op::Lt, {carries[0], builder_.integer(lanes_)})}; });
    Region body = region_of([&] {
      Values next = {builder_.emit(Op::Add, {carries[0], builder_.integer(1)})};
      for (const Value& result : mask.node ? only_if(read(mask), one_lane) : one_lane()) {
        const Value& rows = carries[next.size()];
        auto [values, shape] = row_of(rows, {rows, result});
        values[1] = builder_.emit<Op::Reshape>({result}, {.shape = shape});
        next.push_back(builder_.emit<Op::UpdateSlice>(values, {.steps = Sizes(shape.size(), 1)}));
      }
      return next;
    });
    const Values results = results_of(builder_.loop(initial, carries, std::move(test), std::move(body)));
    return {results.begin() + 1, results.end()};
  }

  Operands check(const Node& node, const Value& mask) {
    const Operand holds = at(node.operands[0]), detail = at(node.operands[1]);
    if (!holds.is_batched && !detail.is_batched) {
      // This form keeps what is proved of a counter.
      const Value is_excused = mask.node ? builder_.emit(Op::Not, {any(mask)}) : Value{};
      copy(node, {mask.node ? builder_.emit(Op::Or, {holds.value, is_excused}) : holds.value, detail.value});
      return {};
    }
    const Value fails = within(mask, builder_.emit(Op::Not, {rules_.spread(holds)}));
    Value reported = detail.value;
    if (detail.is_batched) {
      const Value lowest = rules_.spread({builder_.constant(std::numeric_limits<int64_t>::min(), DType::Int64)});
      reported =
          builder_.emit<Op::Reduce>({rules_.choose(fails, reported, lowest)}, {.dims = {0}, .combiner = Op::Max});
    }
    copy(node, {builder_.emit(Op::Not, {any(fails)}), reported});
    return {};
  }

  Operands cond(const Node& node, const Value& mask) {
    const Flags are_batched = Analysis(known_).of_node(node);
    const Operand test = at(node.operands[0]);
    const auto side = [&](int k, const Value& lanes) { return fitted(emit(node.regions[k], lanes), are_batched); };
    if (!test.is_batched) {
      Region on_true = region_of([&] { return side(0, mask); });
      Region on_false = region_of([&] { return side(1, mask); });
      return marked(results_of(builder_.cond(test.value, std::move(on_true), std::move(on_false))), are_batched);
    }
    Values results = side(0, within(mask, test.value));
    const Values others = side(1, within(mask, builder_.emit(Op::Not, {test.value})));
    for (size_t k = 0; k < results.size(); ++k) {
      const bool is_updated = others[k].op() == Op::UpdateSlice && results[k].op() != Op::UpdateSlice;
      results[k] = is_updated ? rules_.choose(builder_.emit(Op::Not, {test.value}), others[k], results[k])
                              : rules_.choose(test.value, results[k], others[k]);
    }
    return marked(results, are_batched);
  }

  Operands loop(const Node& node, const Value& mask) {
    const auto [carries, is_ragged] = Analysis(known_).of_loop(node);
    const Values initial = fitted(at(node.operands), carries);
    if (is_ragged) return ragged_loop(node, mask, initial, carries);
    if (is_masked(node) && carries.end()[-2]) return masked_loop(node, mask, initial, carries);
    const Values arguments = arguments_like(initial);
    bind(node, arguments, carries);
    // Where no lane is there, it might never end.
    const Value is_reached = mask.node ? any(mask) : Value{};
    Region test = region_of([&] { return Values{within(is_reached, emit(node.regions[0], mask)[0].value)}; });
    Region body = region_of([&] { return fitted(emit(node.regions[1], mask), carries); });
    return marked(results_of(builder_.loop(initial, arguments, std::move(test), std::move(body))), carries);
  }

  Operands masked_loop(const Node& node, const Value& mask, Values initial, const Flags& carries) {
    Value& active = initial.end()[-2];
    if (mask.node) active = rules_.choose(mask, active, builder_.emit(Op::Xor, {active, active}));
    initial.back() = any(active);
    const Values arguments = arguments_like(initial);
    bind(node, arguments, carries);
    Region test = region_of([&] { return Values{arguments.back()}; });
    Region body = region_of([&] {
      Values next = fitted(emit(node.regions[1], {}), carries);
      next.back() = any(next.end()[-2]);
      return next;
    });
    return marked(results_of(builder_.loop(initial, arguments, std::move(test), std::move(body), {.is_masked = true})),
                  carries);
  }

  // After the loop's own carries come each lane's last value of the shared counters, the mask, and whether it has a
  // lane.
  Operands ragged_loop(const Node& node, const Value& mask, Values initial, const Flags& carries) {
    const auto with_test = [&](Values values, const Value& lanes) {
      bind(node, values, carries);
      values.push_back(within(lanes, rules_.spread(emit(node.regions[0], lanes)[0])));
      values.push_back(any(values.back()));
      return values;
    };
    std::vector<size_t> counters;
    for (size_t k = 0; k < carries.size(); ++k) {
      if (carries[k] || node.regions[1].results[k] == node.arguments[k]) continue;
      counters.push_back(k);
      initial.push_back(rules_.spread({initial[k]}));
    }
    initial = with_test(initial, mask);
    const Values arguments = arguments_like(initial);
    const Value& active = arguments.end()[-2];
    Region test = region_of([&] { return Values{arguments.back()}; });
    Region body = region_of([&] {
      bind(node, arguments, carries);
      Values next = fitted(emit(node.regions[1], active), carries);
      for (const size_t k : counters) next.push_back(rules_.spread({next[k]}));
      for (size_t k = 0; k < next.size(); ++k) {
        if (k >= carries.size() || carries[k]) next[k] = rules_.choose(active, next[k], arguments[k]);
      }
      return with_test(next, active);
    });
    const Values finals =
        results_of(builder_.loop(initial, arguments, std::move(test), std::move(body), {.is_masked = true}));
    Operands results = marked(finals, carries);
    for (size_t n = 0; n < counters.size(); ++n) results[counters[n]] = {finals[carries.size() + n], true};
    return results;
  }

  // It keeps its name, and an attribute tells which operands have lanes. All its results have.
  Operands composite(const Node& node, const Value& mask) {
    const Operands operands = at(node.operands);
    Flags given;
    for (const Operand& operand : operands) given.push_back(operand.is_batched);
    const bool has_lanes = std::ranges::count(given, true) > 0;
    const Flags are_batched(node.types.size(), has_lanes);
    const bool has_loop = is_or_holds(node, [](const Node& inner) { return inner.op == Op::While; });
    if (mask.node && (node.has_effects || has_loop)) {  // its regions could not read the mask
      bind(node, values_of(operands), given);
      return marked(fitted(emit(node.regions[0], mask), are_batched), are_batched);
    }
    attr::Composite attributes = node.as<attr::Composite>();
    if (has_lanes) {
      std::string &text = attributes.dictionary, &symbol = attributes.symbol;
      const std::string name = str("vmap", std::ranges::count(symbol, '#'));
      const std::string list =
          join(count_up(std::ssize(given)), [&](int64_t k) { return given[k] ? "true" : "false"; });
      text = str("{", name, " = [", list, "]", text.size() > 2 ? ", " : "", text.substr(1));
      symbol += str("#", lanes_.text(), "_");
      for (const bool flag : given) symbol += flag ? '1' : '0';
    }
    const Values arguments = arguments_like(values_of(operands));
    bind(node, arguments, given);
    std::vector<Region> regions;
    for (const Region& region : node.regions)
      regions.push_back(region_of([&] { return fitted(emit(region, {}), are_batched); }));
    return marked(results_of(builder_.composite(values_of(operands), attributes, arguments, std::move(regions))),
                  are_batched);
  }

  Builder& builder_;
  const Size& lanes_;
  ValueMap<Operand>& known_;
  Rules rules_;
};

}  // namespace

void Batch::bind(const Value& leaf, const Value& batched) {
  known_[leaf] = {batched, true};
  first_stamp_ = std::min(first_stamp_, leaf.node->stamp);
}

Operand Batch::operand_for(const Value& value) const {
  const auto found = known_.find(value);
  return found == known_.end() ? Operand{value} : found->second;
}

gradient::Substitutions Batch::run(Builder& builder, const Values& results, const std::vector<NodePtr>& effects,
                                   const gradient::Substitutions& successors) {
  std::vector<NodePtr> nodes;
  const auto reach = [&](const NodePtr& node) {
    if (node->stamp > first_stamp_ && node->op != Op::Data && seen_.insert({node}).second) nodes.push_back(node);
  };
  for (const Value& result : results) reach(result.node);
  std::ranges::for_each(effects, reach);
  for (size_t next = 0; next < nodes.size(); ++next) {
    for (const NodePtr node = nodes[next]; const Value& operand : node->operands) reach(operand.node);
  }
  std::ranges::sort(nodes, {}, &Node::stamp);

  Batcher batcher(builder, lanes_, known_);
  const Location location = builder.location;
  gradient::Substitutions shared;
  std::unordered_set<const Node*> replaced;
  for (const NodePtr& node : nodes) {
    if (replaced.contains(node.get())) continue;
    const auto pair = std::ranges::find(successors, node, [](const auto& both) { return both.first.node; });
    if (std::ranges::none_of(batcher.at(node->operands), &Operand::is_batched) &&
        values_of(batcher.at(node->operands)) == node->operands) {
      if (std::ranges::count(effects, node)) builder.keep_effect(node);
    } else if (pair != successors.end() && seen_.contains(pair->second)) {
      // All that a successor reads beyond what the earlier loop does is made from nothing, and so is shared.
      batcher.emit(pair->second.node, {});
      replaced.insert(pair->second.node.get());
      for (const Value& result : results_of(node)) known_[result] = batcher.at(Value{pair->second.node, result.index});
    } else {
      batcher.emit(node, {});
    }
  }
  for (const auto& pair : successors) {
    if (!known_.contains(pair.first)) shared.push_back(pair);
  }
  builder.location = location;
  return shared;
}

}  // namespace tx::batching
