#include "lower/schedule.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace tx::loop {
namespace {

using Walk = AccessPattern::Walk;

// Costs count instructions, of which a core runs about two a cycle.
constexpr int kLatency = cost::kLatency * cost::kInstructionsPerCycle;  // of a dependent add, in those units

class Scheduler {
 public:
  Scheduler(const AccessPattern& pattern, const Target& target) : pattern_(pattern), target_(target) {}

  Schedule run() {
    merge_dimensions();
    for (auto* group : {&schedule_.kept, &schedule_.reduced}) {
      if (!schedule_.reduced.empty()) follow_largest_operand(*group);
      for (Axis& axis : *group) axes_.push_back(&axis);
    }
    choose_vector_axis();
    const int64_t vectors = count_vectors(),
                  most = schedule_.reduced.empty() ? cost::kStraightVectors : cost::kStraightTerms;
    schedule_.is_fully_unrolled =
        pattern_.limited.empty() && !pattern_.extents.is_symbolic() &&
        (vectors == 1 ||
         (vectors <= most && vectors * (pattern_.vector_ops + pattern_.per_lane_ops) <= cost::kStraightInstructions));
    if (schedule_.is_fully_unrolled) {
      for (Axis* axis : axes_) axis->unroll = axis->vectors();
    } else if (!schedule_.reduced.empty()) {
      choose_register_tile();
    } else if (!axes_.back()->is_open() && axes_.back()->vectors() <= 4 && pattern_.vector_ops <= 16) {
      axes_.back()->unroll = axes_.back()->vectors();
    }
    if (!schedule_.reduced.empty()) hide_latency();
    if (schedule_.reduced.empty() && !schedule_.is_fully_unrolled && !axes_.empty()) find_interior(*axes_.back());
    return schedule_;
  }

 private:
  void merge_dimensions() {
    for (int64_t dim = 0; dim < std::ssize(pattern_.extents); ++dim) {
      Axis axis{dim, pattern_.extents[dim], contains(pattern_.ordered, dim), contains(pattern_.limited, dim)};
      if (axis.extent == 1 && !axis.is_limited) continue;
      std::vector<Axis>& group = contains(pattern_.reduced, dim) ? schedule_.reduced : schedule_.kept;
      if (!group.empty() && continues(group.back(), axis)) {
        axis.extent *= group.back().extent;
        group.pop_back();
      }
      group.push_back(axis);
    }
  }

  bool continues(const Axis& outer, const Axis& inner) const {
    if (outer.is_ordered || inner.is_ordered || outer.is_limited || inner.is_limited) return false;
    return std::ranges::all_of(pattern_.walks, [&](const Walk& walk) {
      return walk.strides[outer.dim] == walk.strides[inner.dim] * inner.extent;
    });
  }

  void follow_largest_operand(std::vector<Axis>& group) const {
    const Walk& largest = *std::ranges::max_element(pattern_.walks, {}, [&](const Walk& walk) {
      double elements = walk.use == Purpose::Load;
      for (size_t dim = 0; dim < walk.strides.size(); ++dim)
        elements *= walk.strides[dim] != 0 ? pattern_.extents[dim].usual() : 1;
      return elements;
    });
    std::ranges::stable_sort(group, std::greater<>(),
                             [&](const Axis& axis) { return std::abs(largest.strides[axis.dim].usual()); });
  }

  int64_t count_vectors() const {
    int64_t vectors = 1;
    for (const Axis* axis : axes_) vectors = std::min(static_cast<double>(vectors) * axis->vectors(), 0x1p60);
    return vectors;
  }

  bool is_reduced(const Axis& axis) const { return contains(pattern_.reduced, axis.dim); }

  // Of the whole kernel, with the lanes as they now stand on `along`, which may be null.
  double total_cost(const Axis* along) const {
    const int lanes = along ? along->lanes : 1;
    double results = 1;
    for (const Axis& axis : schedule_.kept) results *= axis.vectors();
    const double vectors = count_vectors();
    double cost = vectors * (pattern_.vector_ops + pattern_.per_lane_ops * lanes);
    for (const Walk& walk : pattern_.walks) {
      const int64_t stride = along ? walk.strides[along->dim].usual() : 0;
      const bool in_reduction =
          std::ranges::any_of(pattern_.reduced, [&](int64_t dim) { return walk.strides[dim] != 0; });
      const bool varies = std::ranges::any_of(walk.strides, [](const Size& step) { return step != 0; });
      const bool is_scattered =
          walk.use == Purpose::Gathered ? stride != 0 : walk.use != Purpose::Counted && std::abs(stride) > 1;
      if (varies) cost += (in_reduction ? vectors : results) * (is_scattered ? 2 * lanes : 1);
    }
    if (along && is_reduced(*along)) cost += results * 3 * std::log2(lanes);
    return cost;
  }

  void choose_vector_axis() {
    const int widest = target_.vector_bytes / pattern_.element_bytes;
    // Packing a few cheap scalars into a vector takes longer than computing them.
    const bool stays_scalar =
        pattern_.element_bytes > 8 || widest < 2 || (product(pattern_.extents).usual() < 4 && pattern_.vector_ops < 16);
    double least = total_cost(nullptr);
    Axis* best = nullptr;
    for (Axis* axis : axes_) {
      if (axis->is_ordered || stays_scalar) continue;
      axis->lanes = static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(axis->extent.usual(), widest)));
      if (const double cost = total_cost(axis); cost <= least) {
        least = cost;
        best = axis;
        schedule_.lanes = axis->lanes;
      }
      axis->lanes = 1;
    }
    if (best) best->lanes = schedule_.lanes;
    // A limited dimension is on average half as long as its bound.
    least = std::ldexp(least, -static_cast<int>(pattern_.limited.size()));
    schedule_.cycles = static_cast<int64_t>(std::min(least / cost::kInstructionsPerCycle, 1e15)) + 1;
  }

  // Of one step of the reduction for a tile of `rows` by `columns` accumulators.
  double tile_cost(const Axis* down, int64_t rows, const Axis& across, int64_t columns) const {
    if (rows == 0 || columns == 0) return 0;
    int64_t loads = 0;
    for (const Walk& walk : pattern_.walks) {
      if (walk.use != Purpose::Load || walk.strides[schedule_.reduced.back().dim] == 0) continue;
      loads += (down && walk.strides[down->dim] != 0 ? rows : 1) * (walk.strides[across.dim] != 0 ? columns : 1);
    }
    return std::max<int64_t>({rows * columns * pattern_.vector_ops, loads, kLatency}) + 0.25 * loads + 1;
  }

  // An axis along which some operand repeats, so that one load serves several rows of the tile.
  Axis* find_reuse(const Axis& across) {
    Axis* down = nullptr;
    for (Axis& axis : schedule_.kept) {
      for (const Walk& walk : pattern_.walks) {
        if (&axis != &across && walk.use == Purpose::Load && walk.strides[axis.dim] == 0 &&
            walk.strides[across.dim] != 0 && walk.strides[schedule_.reduced.back().dim] != 0) {
          down = &axis;
        }
      }
    }
    return down;
  }

  void choose_register_tile() {
    if (schedule_.kept.empty()) return;
    const auto vectorised = std::ranges::find_if(schedule_.kept, [](const Axis& axis) { return axis.lanes > 1; });
    const bool sums_lanes = vectorised == schedule_.kept.end();
    Axis& across = sums_lanes ? schedule_.kept.front() : *vectorised;
    Axis* down = find_reuse(across);
    const int ops = pattern_.vector_ops + pattern_.per_lane_ops;
    const int64_t budget = ops <= 2 ? target_.vector_registers * 3 / 4 : ops <= 10 ? 8 : 4;
    const int64_t height = down ? down->extent.usual() : 1, width = across.vectors();

    double least = std::numeric_limits<double>::infinity();
    // An extent that is a formula may well be short, and what is left of it is done without a tile.
    const int64_t tallest = down && down->extent.is_symbolic() ? 4 : 8;
    const int64_t widest = across.extent.is_symbolic() ? (sums_lanes || !down ? 4 : 2) : sums_lanes ? 4 : 8;
    for (int64_t rows = 1; rows <= std::min(height, tallest); ++rows) {
      for (int64_t columns = 1; columns <= std::min({width, widest, budget / rows}); ++columns) {
        if (rows > 1 && rows * columns + columns + 1 > target_.vector_registers) continue;
        double cost = 0;
        for (const auto& [tall, times_down] : {std::pair{rows, height / rows}, {height % rows, 1}}) {
          for (const auto& [wide, times_across] : {std::pair{columns, width / columns}, {width % columns, 1}}) {
            cost += times_down * times_across * tile_cost(down, tall, across, wide);
          }
        }
        // A remainder is a second copy of the code, and leaves threads with unequal shares.
        cost *= (height % rows ? 1.05 : 1) * (width % columns ? 1.05 : 1);
        if (cost >= least) continue;
        least = cost;
        across.unroll = columns;
        if (down) down->unroll = rows;
      }
    }
  }

  // Only the innermost loop is split. Along the others a test is made once for a whole row.
  void find_interior(Axis& axis) const {
    const Size begin = pattern_.interior_begins[axis.dim], end = pattern_.interior_ends[axis.dim];
    if (axis.is_limited || axis.is_ordered || (begin == 0 && end == pattern_.extents[axis.dim])) return;
    if (axis.extent != pattern_.extents[axis.dim] || begin.is_symbolic() ||
        end.usual() / axis.step() < ceil_div(begin, axis.step()) + 2)
      return;
    axis.interior_begin = ceil_div(begin, axis.step());
    axis.interior_end = end / axis.step();
  }

  void hide_latency() {
    int64_t results = 1;
    for (const Axis& axis : schedule_.kept) results *= axis.unroll;
    Axis& innermost = schedule_.reduced.back();
    const int64_t chains = std::clamp<int64_t>(cost::kChains / results, 1, innermost.vectors());
    innermost.unroll = std::max(innermost.unroll, chains);
    schedule_.partial_results = static_cast<int>(chains);
  }

  const AccessPattern& pattern_;
  const Target& target_;
  Schedule schedule_;
  std::vector<Axis*> axes_;
};

}  // namespace

Schedule choose_schedule(const AccessPattern& pattern, const Target& target) {
  return Scheduler(pattern, target).run();
}

}  // namespace tx::loop
