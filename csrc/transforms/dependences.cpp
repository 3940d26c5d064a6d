#include "transforms/dependences.h"

namespace tx {
namespace {

constexpr size_t kMostPairs = 2000;
constexpr int kLargestSkew = 3;

// The positions along one dimension of a carried tensor that a value covers.
struct Stretch {
  std::optional<Affine> origin;  // of the value's index 0, if each further index is one further
  std::vector<Affine> lowest, highest;
};

struct Part {
  size_t carry;
  std::vector<Stretch> stretches;
  Ints dims;  // for each dimension of the value, the carry's, or -1
  bool is_whole = true;
};

struct Access {
  Part part;
  bool is_write;
  const Node* inner_loop;  // the outermost one around it
  Constraints assumed;
};

// Follows the carried tensors through the body.
class AccessFinder {
 public:
  explicit AccessFinder(Integers& integers) : integers_(integers) {}

  std::optional<std::vector<Access>> run(const Node& loop, const CountedLoop& counted) {
    for (size_t k = 0; k < loop.arguments.size(); ++k) {
      if (k == counted.position) continue;
      const Shape& shape = loop.arguments[k].shape();
      if (shape.empty()) return std::nullopt;
      Part& whole = parts_[loop.arguments[k]] = {k, {}, count_up(std::ssize(shape))};
      for (const Size& extent : shape) whole.stretches.push_back({Affine{}, {Affine{}}, {integers_.of(extent - 1)}});
    }
    if (!visit_body(loop)) return std::nullopt;
    return std::move(accesses_);
  }

 private:
  const Part* whole_of(const Value& value) const {
    const auto found = parts_.find(value);
    return found != parts_.end() && found->second.is_whole ? &found->second : nullptr;
  }

  void note(const Part& part, bool is_write) { accesses_.push_back({part, is_write, inner_loop_, assumed_}); }

  void read(const Value& value) {
    if (const auto found = parts_.find(value); found != parts_.end()) note(found->second, false);
  }

  bool visit_body(const Node& loop) {
    const Region& body = loop.regions[1];
    if (!visit(loop.regions[0]) || !visit(body)) return false;
    read(loop.regions[0].results[0]);
    for (size_t k = 0; k < body.results.size(); ++k) {
      const Part *given = whole_of(loop.arguments[k]), *returned = whole_of(body.results[k]);
      if (given && (!returned || returned->carry != given->carry)) return false;
      if (!given) read(body.results[k]);
    }
    return true;
  }

  bool visit(const Region& region) {
    return std::ranges::all_of(region.nodes, [&](const NodePtr& node) { return visit(node); });
  }

  bool visit(const NodePtr& node) {
    if (node->op == Op::Call) return false;
    if (node->op == Op::While) return visit_loop(node);
    if (node->op == Op::Cond) return visit_cond(node);
    if (node->operands.empty()) return true;
    std::ranges::for_each(std::span(node->operands).subspan(1), [&](const Value& operand) { read(operand); });
    const auto source = parts_.find(node->operands[0]);
    if (source == parts_.end()) return true;
    const Part part = source->second;
    if (kind_of(node->op) == OpKind::Update && part.is_whole) {
      note(written_part(*node, part), true);
      parts_[{node}] = part;
    } else if (std::optional<Part> view = view_of(*node, part)) {
      view->is_whole = false;
      parts_[{node}] = std::move(*view);
    } else {
      note(part, false);
    }
    return true;
  }

  bool visit_loop(const NodePtr& node) {
    // A part from before the loop may be read before it, or at any of its steps.
    for (const Value& operand : node->operands) {
      if (!whole_of(operand)) read(operand);
    }
    for (size_t k = 0; k < node->arguments.size(); ++k) {
      if (const Part* whole = whole_of(node->operands[k])) {
        parts_[{node, static_cast<int>(k)}] = parts_[node->arguments[k]] = Part(*whole);
      }
    }
    const Node* const outer = inner_loop_;
    inner_loop_ = outer ? outer : node.get();
    const bool is_understood = visit_body(*node);
    inner_loop_ = outer;
    return is_understood;
  }

  bool visit_cond(const NodePtr& node) {
    read(node->operands[0]);
    for (const int side : {0, 1}) {
      const Constraints outer = assumed_;
      for (Affine& constraint : integers_.assuming(node->operands[0], side == 0)) assumed_.push_back(constraint);
      if (!visit(node->regions[side])) return false;
      assumed_ = outer;
    }
    for (const Value& result : results_of(node)) {
      const Value &first = node->regions[0].results[result.index], &second = node->regions[1].results[result.index];
      if (whole_of(first) && whole_of(second) && whole_of(first)->carry == whole_of(second)->carry) {
        parts_[result] = Part(*whole_of(first));
      } else {
        read(first), read(second);
      }
    }
    return true;
  }

  // To `count` elements from `start` on, `step` apart.
  static void narrow(Part& part, int64_t dim, const std::optional<Affine>& start, const Affine& count, int64_t step) {
    if (part.dims[dim] < 0) return;
    Stretch& stretch = part.stretches[part.dims[dim]];
    stretch.origin = start && stretch.origin ? std::optional(*stretch.origin + *start) : std::nullopt;
    if (!stretch.origin) return;
    stretch.lowest.push_back(*stretch.origin);
    stretch.highest.push_back(*stretch.origin + (count - 1) * step);
    if (step != 1) stretch.origin.reset();
  }

  // Nothing where it may be clamped.
  std::optional<Affine> start_of(const Node& node, int64_t dim) {
    const Value& start = starts_of(node)[dim];
    const bool is_exact = contains(in_bounds_of(node), dim) || uniform_constant(start) == 0;
    if (is_exact) return integers_.of(start);
    const bool is_read = node.op == Op::DynamicSlice;
    const auto number = size_in(start);
    const Size count = (is_read ? node.type() : node.operands[1].type()).shape[dim];
    const Size room =
        node.operands[0].shape()[dim] - (count - 1) * (is_read ? Size(1) : node.as<attr::Update>().steps[dim]);
    return number && surely_at_most(0, *number) && surely_less(*number, room) ? std::optional(integers_.of(*number))
                                                                              : std::nullopt;
  }

  Part written_part(const Node& node, Part part) {
    if (node.op == Op::Scatter) return part;
    const Ints& limited = node.as<attr::Update>().dims;
    for (int64_t dim = 0; dim < std::ssize(starts_of(node)); ++dim) {
      const auto found = std::ranges::find(limited, dim);
      const Affine count = found == limited.end() ? integers_.of(node.operands[1].shape()[dim])
                                                  : integers_.of(node.operands.end()[found - limited.end()]);
      narrow(part, dim, start_of(node, dim), count, node.as<attr::Update>().steps[dim]);
    }
    return part;
  }

  std::optional<Part> view_of(const Node& node, Part part) {
    const Shape &shape = node.type().shape, &source = node.operands[0].shape();
    const Ints dims = part.dims;
    switch (node.op) {
      case Op::DynamicSlice:
        for (int64_t dim = 0; dim < std::ssize(shape); ++dim)
          narrow(part, dim, start_of(node, dim), integers_.of(shape[dim]), 1);
        return part;
      case Op::Slice:
        for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
          narrow(part, dim, integers_.of(node.as<attr::Slice>().starts[dim]), integers_.of(shape[dim]),
                 node.as<attr::Slice>().steps[dim]);
        }
        return part;
      case Op::Window:
        for (size_t k = 0, count = node.as<attr::Window>().dims.size(); k < count; ++k) {
          narrow(part, node.as<attr::Window>().dims[k], integers_.of(node.operands[2 + k]),
                 integers_.of(node.operands[2 + count + k]), node.as<attr::Window>().steps[k]);
        }
        return part;
      case Op::Transpose:
        for (size_t dim = 0; dim < shape.size(); ++dim) part.dims[dim] = dims[node.as<attr::Transpose>().dims[dim]];
        return part;
      case Op::Reshape:
        if (without_unit_dims(shape) != without_unit_dims(source)) return std::nullopt;
        part.dims.assign(shape.size(), -1);
        for (size_t dim = 0, from = 0; dim < shape.size(); ++dim) {
          if (shape[dim] == 1) continue;
          while (source[from] == 1) ++from;
          part.dims[dim] = dims[from++];
        }
        return part;
      default: return std::nullopt;
    }
  }

  Integers& integers_;
  ValueMap<Part> parts_;
  std::vector<Access> accesses_;
  const Node* inner_loop_ = nullptr;
  Constraints assumed_;
};

// Two accesses, the first in an earlier step than the second, with what must hold for them to meet.
struct Conflict {
  const Access *earlier, *later;
  Constraints constraints;
};

class ConflictFinder {
 public:
  ConflictFinder(const Node& loop, const CountedLoop& counted, Integers& integers)
      : loop_(loop), integers_(integers), counter_(integers.of(counted.counter)) {}

  Dependences run(const std::vector<Access>& accesses) {
    size_t pairs = 0;
    for (const Access& earlier : accesses) {
      for (const Access& later : accesses) {
        if (earlier.part.carry != later.part.carry || !(earlier.is_write || later.is_write)) continue;
        if (++pairs > kMostPairs) return {};
        Conflict conflict{&earlier, &later, {in_step(1, counter_) - in_step(0, counter_) - 1}};
        add_constraints(conflict.constraints, earlier, 0);
        add_constraints(conflict.constraints, later, 1);
        if (may_hold(conflict.constraints)) conflicts_.push_back(std::move(conflict));
      }
    }
    if (conflicts_.empty()) return {.is_independent = true};
    if (std::optional<Affine> pivot = find_pivot()) return {.is_independent = true, .pivot = std::move(pivot)};
    return find_skew();
  }

 private:
  bool is_inside(int unknown) const { return integers_.value_of(unknown).node->depth > loop_.depth; }

  // Each of the two steps has its own copy of what the body computes. Negative unknowns are the element's position.
  Affine in_step(int step, const Affine& form) const {
    Affine renamed{form.constant};
    for (const auto& [unknown, factor] : form.terms)
      renamed.terms[2 * unknown + (is_inside(unknown) ? step : 0)] = factor;
    return renamed;
  }

  void add_constraints(Constraints& constraints, const Access& access, int step) {
    Constraints mentioned = access.assumed;
    const size_t assumed = mentioned.size();
    mentioned.push_back(counter_);
    for (int dim = 0; dim < std::ssize(access.part.stretches); ++dim) {
      const Stretch& stretch = access.part.stretches[dim];
      for (const Affine& end : stretch.lowest) constraints.push_back(Affine::of(~dim) - in_step(step, end));
      for (const Affine& end : stretch.highest) constraints.push_back(in_step(step, end) - Affine::of(~dim));
      for (const auto* ends : {&stretch.lowest, &stretch.highest})
        mentioned.insert(mentioned.end(), ends->begin(), ends->end());
    }
    const Constraints known = integers_.completed(mentioned);
    for (size_t k = 0; k < known.size(); ++k) {
      if (k < assumed || k >= mentioned.size()) constraints.push_back(in_step(step, known[k]));
    }
  }

  bool is_ruled_out(const Conflict& conflict, const Affine& further) const {
    Constraints constraints = conflict.constraints;
    constraints.push_back(further);
    return !may_hold(std::move(constraints));
  }

  // As where the loop writes a row, and every step reads one element of it.
  std::optional<Affine> find_pivot() const {
    const int counter = counter_.terms.begin()->first;
    const Conflict& first = conflicts_[0];
    for (size_t dim = 0; dim < first.earlier->part.stretches.size(); ++dim) {
      const auto &one = first.earlier->part.stretches[dim].origin, &other = first.later->part.stretches[dim].origin;
      if (!one || !other) continue;
      const int64_t slope = (*one - *other).factor_of(counter);
      const Affine pivot = counter_ - (*one - *other) * slope;
      const auto is_stored = [&](const auto& term) {
        return !is_inside(term.first) && kind_of(integers_.value_of(term.first).op()) == OpKind::Leaf;
      };
      if (std::abs(slope) != 1 || !std::ranges::all_of(pivot.terms, is_stored)) continue;
      const bool separates = std::ranges::all_of(conflicts_, [&](const Conflict& conflict) {
        return is_ruled_out(conflict, in_step(1, pivot - counter_ - 1)) &&
               is_ruled_out(conflict, in_step(0, counter_ - pivot - 1));
      });
      if (separates) return pivot;
    }
    return std::nullopt;
  }

  Dependences find_skew() {
    const Node* const inner = conflicts_[0].earlier->inner_loop;
    const auto counted = inner ? CountedLoop::of(*inner) : std::nullopt;
    const auto is_in_inner = [&](const Conflict& conflict) {
      return conflict.earlier->inner_loop == inner && conflict.later->inner_loop == inner;
    };
    if (!counted || counted->flag.node || !std::ranges::all_of(conflicts_, is_in_inner)) return {};
    const Affine taken = integers_.of(counted->counter) - integers_.of(counted->begin);
    const Affine distance = in_step(1, counter_) - in_step(0, counter_);
    for (int skew = 1; skew <= kLargestSkew; ++skew) {
      const Affine overtakes = in_step(0, taken) - in_step(1, taken) - distance * skew;
      if (std::ranges::all_of(conflicts_,
                              [&](const Conflict& conflict) { return is_ruled_out(conflict, overtakes); })) {
        return {.skewed = inner, .skew = skew};
      }
    }
    return {};
  }

  const Node& loop_;
  Integers& integers_;
  const Affine counter_;
  std::vector<Conflict> conflicts_;
};

}  // namespace

Dependences find_dependences(const Node& loop, const CountedLoop& counted, Integers& integers) {
  const auto accesses = AccessFinder(integers).run(loop, counted);
  return accesses ? ConflictFinder(loop, counted, integers).run(*accesses) : Dependences{};
}

}  // namespace tx
