#include "nest/build_nest.h"

#include <algorithm>

#include "nest/bounds.h"
#include "nest/search.h"

namespace tx::nest {
namespace {

std::string level_text(const Level& level) {
  return level.stage ? str("loop ", text_of(level.variable), " of ", level.stage->name) : "the nest";
}

void prepend(Block& block, Block front) {
  block.insert(block.begin(), std::make_move_iterator(front.begin()), std::make_move_iterator(front.end()));
}

FormulaPtr redirected(const FormulaPtr& formula, const TensorPtr& from, const TensorPtr& to) {
  std::map<FormulaPtr, FormulaPtr> copies;
  for_each_part(formula, [&](const FormulaPtr& part) {
    Formula copy = *part;
    if (copy.tensor == from) copy.tensor = to;
    for (FormulaPtr& operand : copy.operands) operand = copies.at(operand);
    copies[part] = copy.tensor == part->tensor && copy.operands == part->operands ? part : finish(std::move(copy));
  });
  return copies.at(formula);
}

void redirect_loads(Block& block, const TensorPtr& from, const TensorPtr& to) {
  for (Statement& statement : block) {
    if (auto* store = std::get_if<Store>(&statement)) store->value = redirected(store->value, from, to);
    if (auto* loop = std::get_if<For>(&statement)) {
      redirect_loads(loop->body, from, to);
      if (loop->reduction) loop->reduction->term = redirected(loop->reduction->term, from, to);
    }
  }
}

// What surrounds a point of the nest.
struct Context {
  Loops loops;
  std::string serial_because;  // the parallel loop or the reduction that it is in, if any
};

class NestBuilder {
 public:
  explicit NestBuilder(const Schedule& schedule) : schedule(schedule) {}

  BuiltNest run();
  // Puts before the body whatever is computed or copied at the level.
  void add_producers(Block& body, const Level& level, const Context& context);
  bool has_placement_at(const Level& level) const {
    return std::ranges::count(schedule.placements, level, &Placement::level);
  }

  const Schedule& schedule;
  std::vector<DoubtfulRead> doubtful_reads;
  int totals = 0;

 private:
  void add_stage(Block& body, const Stage& stage, const Level& level, const Context& context);
  void add_buffer(Block& body, const Stage& stage, const Region& region, Memory memory, const Context& context);
  void add_copies(Block& body, const TensorPtr& source, const Level& level, const Context& context);
  void refuse_reads_outside(const Block& block, std::set<TensorPtr> available) const;

  const Placement* placement_of(const TensorPtr& stage) const {
    const auto found = std::ranges::find_if(
        schedule.placements, [&](const Placement& placement) { return placement.tensor == stage && !placement.copy; });
    return found == schedule.placements.end() ? nullptr : &*found;
  }
};

// Writes the loops that fill a region of one stage.
class StageWriter {
 public:
  // The reads of a copy are in range by construction.
  StageWriter(NestBuilder& builder, const Stage& stage, const Context& context, bool is_copy)
      : builder_(builder), stage_(stage), is_copy_(is_copy), is_nested_(!context.loops.empty()) {
    open_.push_back({.context = context});
  }

  Block write(const Region& region) {
    Exprs indices;
    for (size_t dim = 0; dim < stage_.axes.size(); ++dim) {
      open_axis(dim, region.origin[dim], region.ends[dim]);
      indices.push_back(renamed_.at(stage_.axes[dim]));
    }
    const FormulaPtr value = translate(stage_.value);
    open_.back().loop.body.push_back(Store{stage_.tensor, indices, value});
    while (open_.size() > 1) close_loop();
    return std::move(open_[0].loop.body);
  }

 private:
  struct OpenLoop {
    Level level;
    For loop;
    Context context;  // inside it
    // The loops so far as the stage's definition has them, whatever part of it is computed here.
    Loops declared;
    Facts endless_axes;
    bool is_reduction = false;
    std::map<FormulaPtr, FormulaPtr> translated;
  };

  void open_loop(const Expr& variable, const Expr& begin, const Expr& end, bool is_reduction = false) {
    const OpenLoop& outer = open_.back();
    OpenLoop inner{{stage_.tensor, variable}, {}, outer.context, outer.declared, outer.endless_axes, is_reduction};
    std::string name = (is_nested_ ? stage_.tensor->name + "." : "") + atom_of(variable).name;
    const auto has_name = [&](const Loop& loop) { return atom_of(loop.variable).name == name; };
    while (std::ranges::any_of(outer.context.loops, has_name)) name += "'";
    const Facts facts = inside(outer.context.loops);
    inner.loop.loop = {renamed_[variable] = new_variable(name), simplify(begin, facts), simplify(end, facts)};
    inner.context.loops.push_back(inner.loop.loop);

    const std::vector<Level>& parallel = builder_.schedule.parallel;
    inner.loop.is_parallel = std::find(parallel.begin(), parallel.end(), inner.level) != parallel.end();
    if (inner.loop.is_parallel && !outer.context.serial_because.empty()) {
      throw RuleError(str("The ", level_text(inner.level), " cannot be parallel: it lies inside ",
                          outer.context.serial_because, "\nMake only an outer loop parallel."));
    }
    if (inner.loop.is_parallel || is_reduction) {
      inner.context.serial_because = (is_reduction ? "the reducing " : "the parallel ") + level_text(inner.level);
    }
    open_.push_back(std::move(inner));
  }

  void close_loop() {
    OpenLoop inner = std::move(open_.back());
    open_.pop_back();
    open_.back().loop.body.push_back(std::move(inner.loop));
    add_producers_inside(std::get<For>(open_.back().loop.body.back()), inner);
  }

  // A reduction's term is read inside its loop, so it joins the body while producers are placed.
  void add_producers_inside(For& loop, const OpenLoop& open) {
    if (loop.reduction) loop.body.push_back(Store{stage_.tensor, {}, loop.reduction->term});
    builder_.add_producers(loop.body, open.level, open.context);
    if (!loop.reduction) return;
    loop.reduction->term = formula_of(loop.body.back());
    loop.body.pop_back();
  }

  void open_axis(size_t dim, Expr begin, Expr end) {
    const Expr& axis = stage_.axes[dim];
    for (const auto& [level, outer, length] : builder_.schedule.splits) {
      if (level != Level{stage_.tensor, axis}) continue;
      open_loop(outer, 0, quotient(end - begin + (length - 1), length));
      begin = begin + renamed_.at(outer) * length;
      end = min_of({begin + length, end});
    }
    open_loop(axis, begin, end);
    if (const std::optional<Expr>& extent = stage_.tensor->shape[dim]) {
      open_.back().declared.push_back({renamed_.at(axis), 0, *extent});
    } else {
      open_.back().endless_axes.push_back(renamed_.at(axis));
    }
  }

  FormulaPtr translate(const FormulaPtr& formula) {
    if (const auto known = open_.back().translated.find(formula); known != open_.back().translated.end()) {
      return known->second;
    }
    const FormulaPtr result = formula->kind == FormulaKind::Reduce ? total_of(formula) : translate_part(*formula);
    return open_.back().translated[formula] = result;
  }

  FormulaPtr translate_part(const Formula& original) {
    auto formula = std::make_unique<Formula>(original);  // off the stack, as this recurses deeply
    for (FormulaPtr& operand : formula->operands) operand = translate(operand);
    for (Expr& index : formula->indices) index = substitute(index, renamed_);
    if (formula->kind == FormulaKind::Load && !is_copy_) guard(*formula);
    return finish(std::move(*formula));
  }

  // Each index is proven to be in range, or is checked before the run, or failing that during it.
  void guard(Formula& load) {
    OpenLoop& here = open_.back();
    const Facts facts = inside(here.declared, here.endless_axes);
    for (size_t dim = 0; dim < load.indices.size(); ++dim) {
      const Expr& index = load.indices[dim];
      const std::optional<Expr>& extent = load.tensor->shape[dim];
      if (proves_not_negative(index, facts) && (!extent || proves_not_negative(*extent - 1 - index, facts))) continue;
      if (has(index, AtomKind::Element) || has(here.declared, AtomKind::Element) || !here.endless_axes.empty()) {
        here.loop.body.push_back(Check{load.tensor, dim, index});
        load.is_checked_late = true;
      } else {
        builder_.doubtful_reads.push_back({stage_.tensor->name, load.tensor, load.indices, dim, here.declared});
      }
    }
  }

  // A reduction leaves the loops that it does not depend on, but for an axis at which something is placed.
  bool stays_in(const Formula& reduce, const OpenLoop& open) const {
    return reduce.free_variables.contains(open.level.variable) ||
           (!open.is_reduction && builder_.has_placement_at(open.level));
  }

  FormulaPtr total_of(const FormulaPtr& reduce) {
    if (totals_.contains(reduce)) return totals_.at(reduce);
    std::vector<OpenLoop> skipped;
    while (open_.size() > 1 && !stays_in(*reduce, open_.back())) {
      skipped.push_back(std::move(open_.back()));
      open_.pop_back();
    }
    const Loop loop = substitute({reduce->loop}, renamed_)[0];
    open_loop(loop.variable, loop.begin, loop.end, /*is_reduction=*/true);
    open_.back().declared.push_back({renamed_.at(loop.variable), loop.begin, loop.end});
    const FormulaPtr term = translate(reduce->operands[0]);
    const FormulaPtr total =
        finish({.kind = FormulaKind::Total, .dtype = reduce->dtype, .name = str("total", builder_.totals++)});
    open_.back().loop.reduction = {total, term, reduce->op};
    close_loop();
    std::move(skipped.rbegin(), skipped.rend(), std::back_inserter(open_));
    return totals_[reduce] = total;
  }

  NestBuilder& builder_;
  const Stage& stage_;
  const bool is_copy_, is_nested_;
  std::vector<OpenLoop> open_;  // the first is the block around the stage's loops
  Bindings renamed_;
  std::map<FormulaPtr, FormulaPtr> totals_;
};

BuiltNest NestBuilder::run() {
  Nest nest{schedule.sizes, schedule.inputs, schedule.outputs};
  add_producers(nest.body, {}, {});
  std::set<TensorPtr> available(nest.inputs.begin(), nest.inputs.end());
  available.insert(nest.outputs.begin(), nest.outputs.end());
  refuse_reads_outside(nest.body, available);
  return {VerifiedNest(std::move(nest)), std::move(doubtful_reads)};
}

// Consumers come first, since a producer's region follows from the loops that read it.
void NestBuilder::add_producers(Block& body, const Level& level, const Context& context) {
  if (level.stage && !has_placement_at(level)) return;
  for (auto stage = schedule.stages.rbegin(); stage != schedule.stages.rend(); ++stage) {
    add_copies(body, stage->tensor, level, context);
    add_stage(body, *stage, level, context);
  }
  for (const TensorPtr& input : schedule.inputs) add_copies(body, input, level, context);
}

void NestBuilder::add_stage(Block& body, const Stage& stage, const Level& level, const Context& context) {
  const Placement* placement = placement_of(stage.tensor);
  if (level != (placement ? placement->level : Level())) return;
  const auto& shape = stage.tensor->shape;
  std::optional<Region> region = Region{Exprs(shape.size())};
  if (level.stage || std::ranges::any_of(shape, std::logical_not<>())) {
    region = region_read(body, stage.tensor, inside(context.loops));
  } else {
    for (const std::optional<Expr>& extent : shape) region->ends.push_back(*extent);
    region->extents = region->ends;
  }
  if (!region) {
    throw RuleError(str(stage.tensor->name, " cannot be computed at ", level_text(level), ": nothing there reads it"));
  }
  if (std::ranges::count(schedule.outputs, stage.tensor)) {
    prepend(body, StageWriter(*this, stage, context, false).write(*region));
  } else {
    add_buffer(body, stage, *region, placement ? placement->memory : Memory::Ordinary, context);
  }
}

void NestBuilder::add_buffer(Block& body, const Stage& stage, const Region& region, Memory memory,
                             const Context& context) {
  const bool is_copy = std::ranges::count(schedule.placements, stage.tensor, &Placement::copy);
  prepend(body, StageWriter(*this, stage, context, is_copy).write(region));
  prepend(body, {Allocate{stage.tensor, memory, region.extents}, Window{stage.tensor, region.origin, region.extents}});
}

void NestBuilder::add_copies(Block& body, const TensorPtr& source, const Level& level, const Context& context) {
  for (const Placement& placement : schedule.placements) {
    if (!placement.copy || placement.tensor != source || placement.level != level) continue;
    const std::optional<Region> region = region_read(body, source, inside(context.loops));
    if (!region)
      throw RuleError(str(source->name, " cannot be cached at ", level_text(level), ": nothing there reads it"));
    redirect_loads(body, source, placement.copy);
    Exprs axes;
    for (size_t dim = 0; dim < source->shape.size(); ++dim) axes.push_back(new_variable(str("i", dim)));
    const FormulaPtr load =
        finish({.kind = FormulaKind::Load, .dtype = source->dtype, .tensor = source, .indices = axes});
    add_buffer(body, {placement.copy, axes, load}, *region, placement.memory, context);
  }
}

void NestBuilder::refuse_reads_outside(const Block& block, std::set<TensorPtr> available) const {
  const auto check = [&](const FormulaPtr& part) {
    if (!part->tensor || available.contains(part->tensor)) return;
    const Placement* placement = placement_of(part->tensor);
    TX_ASSERT(placement, part->tensor->name, " was never computed");
    throw RuleError(str(part->tensor->name, " is computed at ", level_text(placement->level),
                        ", but is read outside it\nCompute its readers inside that loop, or compute it further out."));
  };
  for (const Statement& statement : block) {
    if (const auto* window = std::get_if<Window>(&statement)) available.insert(window->tensor);
    if (const auto* store = std::get_if<Store>(&statement)) for_each_part(store->value, check);
    if (const auto* loop = std::get_if<For>(&statement)) {
      Block body = loop->body;
      if (loop->reduction) body.push_back(Store{nullptr, {}, loop->reduction->term});
      refuse_reads_outside(body, available);
    }
  }
}

}  // namespace

BuiltNest build_nest(const Schedule& schedule) { return NestBuilder(schedule).run(); }

}  // namespace tx::nest
