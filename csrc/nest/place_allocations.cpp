#include "nest/place_allocations.h"

#include <algorithm>
#include <utility>

#include "nest/maximum.h"
#include "nest/search.h"

namespace tx::nest {
namespace {

class Placer {
 public:
  explicit Placer(LoopAllocations policy) : policy_(policy) {}

  PlacedNest run(Nest nest) {
    nest.body = place_in(std::move(nest.body));
    return {VerifiedNest(std::move(nest)), std::move(buffers_), std::move(warnings_)};
  }

 private:
  Block place_in(Block block) {
    blocks_.emplace_back();
    for (Statement& statement : block) {
      if (const auto* allocate = std::get_if<Allocate>(&statement)) {
        place(*allocate);
        continue;
      }
      if (auto* loop = std::get_if<For>(&statement)) {
        loops_.push_back(loop->loop);
        const size_t outer_floor = std::exchange(floor_, loop->is_parallel ? loops_.size() : floor_);
        loop->body = place_in(std::move(loop->body));
        floor_ = outer_floor;
        loops_.pop_back();
      }
      blocks_.back().push_back(std::move(statement));
    }
    Block placed = std::move(blocks_.back());
    blocks_.pop_back();
    return placed;
  }

  // How many loops an allocation of this size must stay inside.
  size_t depth_needed_by(const Expr& size) const {
    size_t depth = loops_.size();
    while (depth > 0 && !mentions(size, loops_[depth - 1].variable)) --depth;
    return depth;
  }

  void place(Allocate allocate) {
    PlacedBuffer buffer{.tensor = allocate.tensor, .memory = allocate.memory, .is_per_thread = floor_ > 0};
    buffer.elements = buffer.need = product_of(allocate.extents);
    buffer.loops = loops_;
    size_t depth = 0;
    for (const Expr& extent : allocate.extents) depth = std::max(depth, depth_needed_by(extent));

    if ((depth == 0 || policy_ == LoopAllocations::Relax) && relax(allocate.extents, buffer)) {
      if (buffer.elements != buffer.need || depth > 0) allocate.extents = {buffer.elements};
      depth = 0;
    } else {
      allow_on_heap(buffer, depth);
      allocate.is_on_heap = buffer.is_on_heap = true;
    }
    depth = std::max(depth, floor_);
    if (depth > 0) buffer.scope = loops_[depth - 1].variable;
    blocks_[depth].push_back(std::move(allocate));
    buffers_.push_back(std::move(buffer));
  }

  // Returns whether there is a bound.
  bool relax(const Exprs& extents, PlacedBuffer& buffer) const {
    Expr elements = 1;
    int varying_extents = 0;
    buffer.is_exact = !has(buffer.need, AtomKind::Element);
    for (const Expr& extent : extents) {
      const bool varies = depth_needed_by(extent) > 0;
      const Maximum maximum = varies ? maximum_over(extent, loops_, {}) : Maximum{extent};
      const std::optional<Expr> bound = maximum.value ? bound_without_data(*maximum.value) : std::nullopt;
      if (!bound) return false;
      // The size matters only if the loops have a step.
      elements = elements * simplify(*bound, inside(loops_));
      buffer.is_exact &= maximum.is_exact && (varying_extents += varies) <= 1;
    }
    buffer.elements = elements;
    if (elements.is_constant() && !has(buffer.need, AtomKind::Size) && !has(loops_, AtomKind::Size)) {
      buffer.elements = reserved_elements(buffer, {});
      buffer.is_exact = true;
    }
    return true;
  }

  void allow_on_heap(const PlacedBuffer& buffer, size_t depth) {
    const bool has_no_bound = depth == 0 || policy_ == LoopAllocations::Relax;
    const std::string cause =
        str("The size of ", buffer.tensor->name, ", ", text_of(buffer.need), " elements, depends on ",
            depth > 0 ? "the loop variable " + text_of(loops_[depth - 1].variable) : "an input's values",
            has_no_bound ? " and has no bound" : "");
    const char* remedy = has_no_bound ? "Clamp it to a bound" : "Use loop_allocations=\"relax\"";
    if (depth > 0 && policy_ == LoopAllocations::Error) {
      throw RuleError(cause +
                      "\nUse loop_allocations=\"relax\" to reserve its maximum, or \"keep\" to allocate it at "
                      "every step.");
    }
    if (buffer.memory == Memory::Local) {
      throw RuleError(str(cause, ", but l1 cannot be allocated while a nest runs\n", remedy, ", or put it in dram."));
    }
    if (depth > 0) warnings_.push_back(str(cause, ", so it is allocated at every step. ", remedy, " to avoid that."));
  }

  const LoopAllocations policy_;
  Loops loops_;
  std::vector<Block> blocks_;  // what has been placed so far, by the number of loops around it
  size_t floor_ = 0;           // the loops down to the innermost parallel one
  std::vector<PlacedBuffer> buffers_;
  std::vector<std::string> warnings_;
};

}  // namespace

PlacedNest place_allocations(const VerifiedNest& nest, LoopAllocations policy) { return Placer(policy).run(*nest); }

int64_t reserved_elements(const PlacedBuffer& buffer, const Bindings& sizes) {
  const int64_t bound = std::max<int64_t>(evaluate(buffer.elements, sizes), 0);
  if (has(buffer.need, AtomKind::Element) || has(buffer.loops, AtomKind::Element)) return bound;
  const Loops loops = substitute(buffer.loops, sizes);
  if (!buffer.is_exact) return largest_size(substitute(buffer.need, sizes), loops, bound);
  const SearchResult any = find_step(0, loops);
  return any.step || any.gave_up ? bound : 0;
}

}  // namespace tx::nest
