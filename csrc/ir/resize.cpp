#include "ir/resize.h"

#include <map>
#include <utility>

#include "ir/rewriter.h"
#include "ir/structure.h"
#include "ir/verifier.h"

namespace tx {
namespace {

using SizeKey = std::pair<const void*, int64_t>;

bool has_free_constant(const Node& node) {
  return node.op == Op::Constant && (node.type().dtype == DType::Int64 || is_float(node.type().dtype));
}

// The sizes that are written in a node. The rest follow from its operands.
template <class Visit>
void for_each_size(Op op, Attributes& attributes, std::vector<Type>& types, Visit&& visit) {
  for (Size* const size : sizes_in(attributes)) visit(*size);
  for (size_t k = 0; op == Op::Call && k < types.size(); ++k) std::ranges::for_each(types[k].shape, visit);
}

// The parameters come first, used or not.
template <class Visit>
void for_each_node_once(const Computation& computation, Visit&& visit) {
  for (const Value& parameter : computation.parameters) visit(*parameter.node);
  for_each_node(computation.body, [&](const NodePtr& node) {
    if (node->op != Op::Parameter) visit(*node);
  });
}

// Copies a computation with other sizes.
class Resizer : public Rewriter {
 public:
  Computation resized(const Computation& computation) {
    Values parameters;
    for (const Value& parameter : computation.parameters) {
      builder_.location = parameter.node->location;
      parameters.push_back(replacements_[parameter] = rewrite(*parameter.node, {}));
    }
    return {computation.name, parameters, rewrite_body(computation.body), computation.written};
  }

 protected:
  virtual void resize(const Node& node, Attributes& attributes, std::vector<Type>& types) = 0;

  Value rewrite(const Node& node, Values operands) override {
    Attributes attributes = node.attributes;
    std::vector<Type> none;
    resize(node, attributes, none);
    return node.op == Op::Size ? word(std::get<attr::Formula>(attributes).size)
                               : builder_.emit(node.op, std::move(operands), std::move(attributes));
  }

  Values rewrite_effect(const Node& node, Values operands) override {
    Attributes attributes = node.attributes;
    std::vector<Type> types = node.types;
    resize(node, attributes, types);
    return results_of(builder_.effect(node.op, std::move(operands), types, node.as<attr::Effect>(), node.payload));
  }
};

class Specialiser : public Resizer {
 public:
  explicit Specialiser(const Ints& values) : values_(values) {}

 private:
  void resize(const Node& node, Attributes& attributes, std::vector<Type>& types) override {
    for_each_size(node.op, attributes, types, [&](Size& size) { size = size.at(values_); });
  }

  const Ints& values_;
};

// What each symbol has been in the earlier members, and is in the new one.
struct History {
  Sizes earlier;
  Ints now;

  std::pair<SizeKey, int64_t> of(const Size& size) const { return {size.with(earlier).key(), size.at(now)}; }
};

// Two sizes that must be one for the types to agree.
struct Mismatch {
  Size left, right;
};

// Writes the member with a formula for each number. Sizes with one history are taken to be equal.
class Generaliser : public Resizer {
 public:
  Generaliser(const std::unordered_map<const Node*, size_t>& starts, const Sizes& formulas, const History& history)
      : starts_(starts), formulas_(formulas), history_(history) {}

 private:
  void agree(const Size& size) {
    if (!size.is_symbolic()) return;
    const auto past = history_.of(size);
    const Size known =
        past.first == Size(past.second).key() ? Size(past.second) : by_history_.emplace(past, size).first->second;
    if (known != size) throw Mismatch{known, size};
  }

  void resize(const Node& node, Attributes& attributes, std::vector<Type>& types) override {
    size_t next = starts_.at(&node);
    for_each_size(node.op, attributes, types, [&](Size& size) { agree(size = formulas_[next++]); });
  }

  Value rewrite(const Node& node, Values operands) override {
    if (has_free_constant(node) && formulas_[starts_.at(&node)].is_symbolic()) {
      const Size& formula = formulas_[starts_.at(&node)];
      const Value bits = word(node.as<attr::Constant>().bits < 0 ? -1 - formula : formula);
      if (node.type().dtype == DType::Int64) return bits;
      return builder_.emit<Op::Convert>({builder_.emit<Op::Bitcast>({bits}, {.dtype = DType::Float64})},
                                        {.dtype = node.type().dtype});
    }
    if (node.op == Op::Reshape) agree_on_groups(node, operands[0].shape());
    const Value value = Resizer::rewrite(node, std::move(operands));
    for (const Size& size : value.shape()) agree(size);
    return value;
  }

  // Each run of dimensions that has the same elements on both sides is an equation.
  void agree_on_groups(const Node& reshape, const Shape& from) {
    const Shape &old_from = reshape.operands[0].shape(), &old_to = reshape.type().shape;
    Size left = 1, right = 1, old_left = 1, old_right = 1;
    for (size_t a = 0, b = 0; a < old_from.size() || b < old_to.size();) {
      if (b == old_to.size() || (a < old_from.size() && old_left <= old_right)) {
        left *= from[a], old_left *= old_from[a], ++a;
      } else {
        right *= formulas_[starts_.at(&reshape) + b], old_right *= old_to[b], ++b;
      }
      if (old_left != old_right || history_.of(left) != history_.of(right)) continue;
      if (left != right) throw Mismatch{left, right};
      left = right = old_left = old_right = 1;
    }
  }

  const std::unordered_map<const Node*, size_t>& starts_;
  const Sizes& formulas_;
  const History& history_;
  std::map<std::pair<SizeKey, int64_t>, Size> by_history_;
};

// A symbol for each history. A size that has kept its distance from another, or its sum with it, is taken to go on so.
Sizes guess_formulas(const Sizes& earlier, const Skeleton& skeleton, History& history) {
  Sizes formulas = earlier;
  std::map<std::pair<SizeKey, int64_t>, Size> known;
  for (const bool are_sizes : {true, false}) {
    const int64_t of_sizes = std::ssize(history.now);
    for (size_t k = 0; k < formulas.size(); ++k) {
      const int64_t now = skeleton.numbers[k];
      if (skeleton.is_size[k] != are_sizes || earlier[k] == now) continue;
      const auto [entry, is_new] = known.emplace(std::pair{earlier[k].key(), now}, Size());
      const bool may_be_count = are_sizes || now < int64_t{1} << 40;
      const int64_t candidates = is_new && may_be_count ? (are_sizes ? std::ssize(history.now) : of_sizes) : 0;
      for (int64_t symbol = 0; symbol < candidates && entry->second == 0; ++symbol) {
        for (const int sign : {1, -1}) {
          const int64_t offset = now - sign * history.now[symbol];
          if (earlier[k] == history.earlier[symbol] * sign + offset)
            entry->second = Size::symbol(symbol) * sign + offset;
        }
      }
      if (entry->second == 0) {
        entry->second = Size::symbol(std::ssize(history.now));
        history.earlier.push_back(earlier[k]), history.now.push_back(now);
      }
      formulas[k] = entry->second;
    }
  }
  return formulas;
}

// Returns the formulas without the symbol, and with the later ones moved down.
void eliminate(const Solution& solution, Sizes& formulas, History& history) {
  Sizes replacements;
  for (int64_t k = 0; k < std::ssize(history.now); ++k) replacements.push_back(Size::symbol(k - (k > solution.symbol)));
  replacements[solution.symbol] = solution.value.with(replacements);
  for (Size& formula : formulas) formula = formula.with(replacements);
  history.earlier.erase(history.earlier.begin() + solution.symbol);
  history.now.erase(history.now.begin() + solution.symbol);
}

}  // namespace

int64_t symbol_count(const Computation& computation) {
  int64_t count = 0;
  const auto note = [&](const Sizes& sizes) {
    for (const Size& size : sizes) count = std::max(count, size.symbol_count());
  };
  for_each_node_once(computation, [&](const Node& node) {
    std::visit(
        [&](const auto& own) {
          if constexpr (requires { own.starts; }) note(own.starts);
          if constexpr (requires { own.steps; }) note(own.steps);
          if constexpr (requires { own.strides; }) note(own.strides);
        },
        node.attributes);
    if (node.op == Op::Size) note({node.as<attr::Formula>().size});
    for (const Type& type : node.types) note(type.shape);
  });
  return count;
}

Computation specialise(const Computation& computation, const Ints& values) {
  return Specialiser(values).resized(computation);
}

Skeleton::Skeleton(const Computation& computation) {
  std::unordered_map<const Node*, int64_t> ids;
  const auto add_values = [&](const Values& values) {
    append_number(structure, std::ssize(values));
    for (const Value& value : values) {
      append_number(structure, ids.emplace(value.node.get(), ids.size()).first->second);
      append_number(structure, value.index);
    }
  };
  for_each_node_once(computation, [&](const Node& node) {
    Attributes attributes = node.attributes;
    std::vector<Type> types = node.op == Op::Call ? node.types : std::vector<Type>{};
    if (has_free_constant(node)) {
      // A symbol is not negative, so the sign is structure.
      const Bits bits = std::exchange(std::get<attr::Constant>(attributes).bits, bits_in(node) < 0);
      numbers.push_back(bits < 0 ? ~bits : bits), is_size.push_back(false);
    }
    for_each_size(node.op, attributes, types, [&](Size& size) {
      numbers.push_back(size), is_size.push_back(true);
      size = size == 0 || size == 1 ? size : Size(2);
    });
    append_number(structure, static_cast<int>(node.op));
    append_number(structure, node.depth);
    append_number(structure, ids.emplace(&node, ids.size()).first->second);
    append_attributes(structure, attributes);
    structure += join(types, [](const Type& type) { return type.text(); }) + ";";
    add_values(node.operands), add_values(node.arguments);
    for (const Region& region : node.regions)
      append_number(structure, std::ssize(region.nodes)), add_values(region.results);
  });
  add_values(computation.body.results);
  structure += join(computation.written);
}

std::optional<Ints> Family::match(const Skeleton& skeleton) const {
  Ints values;
  for (const int64_t position : positions_) values.push_back(skeleton.numbers[position]);
  try {
    for (size_t k = 0; k < formulas_.size(); ++k) {
      if (formulas_[k].at(values) != skeleton.numbers[k]) return std::nullopt;
    }
  } catch (const symbolic::Overflow&) {
    return std::nullopt;
  }
  return values;
}

std::optional<std::pair<Family, Computation>> Family::with(const Computation& member, const Skeleton& skeleton) const {
  std::unordered_map<const Node*, size_t> starts;
  size_t count = 0;
  bool has_new_size = false, can_vary = true;
  for_each_node_once(member, [&](const Node& node) {
    starts[&node] = count;
    count += has_free_constant(node);
    Attributes attributes = node.attributes;
    std::vector<Type> types = node.types;
    for_each_size(node.op, attributes, types, [&](const Size& size) { has_new_size |= formulas_[count++] != size; });
    can_vary &= !layout_in(node) && !is_stream(node);
  });
  if (!has_new_size || !can_vary) return std::nullopt;

  try {
    History history;
    Family wider = *this;
    wider.formulas_ = guess_formulas(formulas_, skeleton, history);
    for (;;) {
      try {
        Computation computation = Generaliser(starts, wider.formulas_, history).resized(member);
        verify(computation);
        wider.positions_.clear();
        for (int64_t k = 0; k < std::ssize(history.now); ++k)
          wider.positions_.push_back(std::ranges::find(wider.formulas_, Size::symbol(k)) - wider.formulas_.begin());
        return wider.match(skeleton) ? std::optional(std::pair(wider, std::move(computation))) : std::nullopt;
      } catch (const Mismatch& mismatch) {
        const std::optional<Solution> solution = solve(mismatch.left, mismatch.right);
        if (!solution) return std::nullopt;
        eliminate(*solution, wider.formulas_, history);
      }
    }
  } catch (const RuleError&) {
    // The types need an equation that the histories do not show.
    return std::nullopt;
  }
}

}  // namespace tx
