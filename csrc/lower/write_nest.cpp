#include "lower/write_nest.h"

#include <algorithm>

#include "ir/cost_model.h"
#include "ir/type_rules.h"
#include "lower/evaluator.h"

namespace tx::loop {
namespace {

// A float sum is added to a float64 total after this many terms, so its error does not grow with its length.
constexpr int64_t kTermsPerBlock = 512;
// Keeps the product of a shard's number and a count of tiles far from overflow.
constexpr int64_t kMostLimitedShards = 1024;

// One vector of the iteration space.
struct Point {
  Indices indices;
  int active = 1;
  Reg mask = kNone;
};
using Tile = std::vector<Point>;
using TileVisitor = std::function<void(const Tile&)>;

// Each point of `tile`, moved to each vector of [start, start + count) along the axis.
Tile spread(const Tile& tile, const Axis& axis, const Index& start, int64_t count) {
  Tile points;
  for (const Point& point : tile) {
    for (int64_t offset = 0; offset < count; offset += axis.lanes) {
      Point& moved = points.emplace_back(point);
      moved.indices[axis.dim] = start + offset;
      if (axis.lanes == 1) continue;
      moved.indices[axis.dim].per_lane = 1;
      moved.active = static_cast<int>(std::min<int64_t>(axis.lanes, count - offset));
    }
  }
  return points;
}

class NestWriter {
 public:
  NestWriter(const Nest& nest, const ValueMap<Place>& places, const Target& target)
      : may_fuse_(!target.is_exact),
        nest_(nest),
        context_{places, {}, {nest.destination.buffer}},
        builder_(context_.builder),
        extents_(nest.reduction ? nest.reduction->operands[0].shape() : nest.value.shape()) {}

  // Writes one element under a loop for each dimension, and reads off how the indices depend on them.
  AccessPattern access_pattern() {
    std::vector<KernelContext::Access> accesses;
    context_.accesses = &accesses;
    std::vector<Reg> counters;
    AccessPattern pattern{.extents = extents_};
    const std::function<void(Point)> descend = [&](Point point) {
      if (point.indices.size() < extents_.size()) {
        return builder_.loop(builder_.constant(0), builder_.constant(1), extents_[counters.size()], [&](Reg counter) {
          counters.push_back(counter);
          point.indices.push_back(Index::of(counter));
          descend(point);
        });
      }
      const Reg reduced =
          nest_.reduction ? evaluator_at(point).evaluate(nest_.reduction->operands[0], point.indices) : kNone;
      if (nest_.reduction) count_arithmetic(pattern);
      write_result(point, reduced);
      if (!nest_.reduction) count_arithmetic(pattern);
    };
    descend({});

    int float_bytes = 0, other_bytes = 4;
    for (Reg reg = 0; reg < builder_.size(); ++reg) {
      const Instruction& instruction = builder_.at(reg);
      if (builder_.level_of(reg) > 0 && is_float(instruction.dtype))
        float_bytes = std::max(float_bytes, size_of(instruction.dtype));
    }
    pattern.interior_begins.resize(extents_.size());
    pattern.interior_ends = extents_;
    for (const auto& [index, use, dtype, unmasked, slot] : accesses) {
      for (size_t dim = 0; unmasked != 0 && dim < counters.size(); ++dim) {
        if (index.terms != Index::of(counters[dim]).terms) continue;
        pattern.interior_begins[dim] = larger(pattern.interior_begins[dim], -index.constant);
        pattern.interior_ends[dim] = smaller(pattern.interior_ends[dim], unmasked - index.constant);
      }
      AccessPattern::Walk& walk = pattern.walks.emplace_back(AccessPattern::Walk{{}, use});
      for (const Reg counter : counters) walk.strides.push_back(index.factor_of(counter));
      if (use == Purpose::Load || use == Purpose::Store) other_bytes = std::max(other_bytes, size_of(dtype));
    }
    pattern.element_bytes = float_bytes && other_bytes <= 8 ? float_bytes : other_bytes;
    if (nest_.reduction) pattern.reduced = nest_.reduction->as<attr::Reduce>().dims;
    for (const Displacement& displacement : nest_.displacements) {
      if (displacement.index.type().rank() > 0) pattern.ordered = count_up(displacement.index.type().rank());
    }
    for (int64_t dim = 0; dim < std::ssize(nest_.limits); ++dim) {
      if (nest_.limits[dim].node) pattern.limited.push_back(dim);
    }
    if (nest_.running_dim >= 0) pattern.ordered = {nest_.running_dim};
    if (!counters.empty() && !extents_.is_symbolic()) find_reaches(accesses, counters[0]);
    return pattern;
  }

  // After `access_pattern`: how far from its own row, along the first dimension, it touches each buffer.
  std::map<BufferId, std::optional<Sweep::Reach>> reaches;
  std::optional<Range> written_rows;

  // After `write`: sets the rows of a shard, if the shards divide the first dimension.
  bool set_rows_of_shards(Sweep& sweep) const {
    if (shards_ == 1 || extents_.is_symbolic() || schedule_.kept[0].is_limited) return false;
    const Axis& axis = schedule_.kept[0];
    sweep.rows = axis.step();
    sweep.per_shards = product({extents_.begin() + 1, extents_.begin() + axis.dim + 1});
    return axis.extent == extents_[0] * sweep.per_shards;
  }

  std::pair<Function, std::vector<BufferId>> write(Schedule schedule) {
    schedule_ = std::move(schedule);
    std::vector<Axis>& kept = schedule_.kept;
    const auto running = std::ranges::find(kept, nest_.running_dim, &Axis::dim);
    if (running != kept.end()) {
      running_axis_ = *running;
      kept.erase(running);
    }
    const auto shared =
        std::ranges::find_if(kept, [](const Axis& axis) { return !axis.is_ordered && axis.tiles() > 1; });
    const bool may_follow =
        shared == kept.begin() && !nest_.reduction && nest_.value.type().usual_bytes() >= cost::kResidentBytes;
    if (shared != kept.end() && (schedule_.cycles >= cost::kParallelCycles || may_follow || extents_.is_symbolic()) &&
        !schedule_.is_fully_unrolled) {
      std::rotate(kept.begin(), shared, shared + 1);
      shards_ = kept[0].extent.is_symbolic() ? kMostLimitedShards
                : kept[0].is_limited         ? std::min(kept[0].tiles(), kMostLimitedShards)
                                             : kept[0].tiles();
    }
    write_kept_loops(0, {Point{Indices(extents_.size())}});
    Function kernel = builder_.finish();
    kernel.shards = shards_;
    kernel.cycles = schedule_.cycles;
    kernel.is_fully_unrolled = schedule_.is_fully_unrolled;
    return {std::move(kernel), std::move(context_.buffers)};
  }

 private:
  void find_reaches(const std::vector<KernelContext::Access>& accesses, Reg row) {
    for (const KernelContext::Access& access : accesses) {
      if (access.use != Purpose::Load && access.use != Purpose::Store) continue;
      const Size pitch = access.index.factor_of(row);
      const std::optional<SizeRange> rest = builder_.range_of(access.index + Index::of(row) * -pitch, 1);
      const auto row_of = [&](int64_t element) { return element / pitch - (element % pitch < 0); };
      std::optional<Sweep::Reach> own;
      if (rest && !Sizes{pitch, rest->lowest, rest->highest}.is_symbolic() && pitch > 0)
        own = {{row_of(rest->lowest), row_of(rest->highest)}, pitch};
      if (own && access.use == Purpose::Store) written_rows = own->rows;
      std::optional<Sweep::Reach>& all = reaches.emplace(context_.buffers[access.slot], own).first->second;
      if (!all || !own || all->pitch != pitch) all.reset();
      if (all)
        all->rows = {std::min(all->rows.lowest, own->rows.lowest), std::max(all->rows.highest, own->rows.highest)};
    }
  }

  void count_arithmetic(AccessPattern& pattern) const {
    for (Reg reg = 0; reg < builder_.size(); ++reg) {
      const Instruction& instruction = builder_.at(reg);
      if (instruction.code != Code::Apply || builder_.level_of(reg) == 0 || is_address_arithmetic(instruction))
        continue;
      const bool is_per_lane = cost::is_per_lane(instruction.op, instruction.dtype);
      (is_per_lane ? pattern.per_lane_ops : pattern.vector_ops) +=
          cost::instructions_of(instruction.op, instruction.dtype);
    }
    if (nest_.reduction && !fused_product()) ++pattern.vector_ops;
  }

  bool is_address_arithmetic(const Instruction& instruction) const {
    return instruction.code == Code::For || instruction.code == Code::Constant || instruction.code == Code::Size ||
           (instruction.code == Code::Apply && instruction.dtype == DType::Int64 &&
            (instruction.op == Op::Add || instruction.op == Op::Mul) &&
            builder_.at(instruction.operands[1]).code != Code::Load &&
            is_address_arithmetic(builder_.at(instruction.operands[0])));
  }

  Lanes lanes_at(const Point& point) const { return {schedule_.lanes, point.active, point.mask}; }

  Evaluator evaluator_at(const Point& point) {
    Evaluator evaluator(context_, lanes_at(point));
    for (size_t dim = 0; dim < nest_.limits.size(); ++dim) {
      if (nest_.limits[dim].node) evaluator.assume_below(point.indices[dim], nest_.limits[dim]);
    }
    return evaluator;
  }

  // It is above the extent only where two sizes differ that a check is about to refuse.
  Reg limit_of(const Axis& axis) {
    if (!axis.is_limited) return builder_.integer(axis.extent);
    const Reg limit = Evaluator(context_, {}).evaluate(nest_.limits[axis.dim], {});
    return builder_.apply(Op::Min, limit, builder_.integer(axis.extent));
  }

  Reg whole_tiles(const Axis& axis) {
    return axis.is_limited ? builder_.divided(limit_of(axis), axis.step())
                           : builder_.integer(axis.extent / axis.step());
  }

  // Whole tiles [begin, end) of an axis.
  void sweep_tiles(const Axis& axis, const Tile& tile, Reg begin, Reg end, const TileVisitor& visit) {
    const auto body = [&](Reg counter) { visit(spread(tile, axis, Index::of(counter) * axis.step(), axis.step())); };
    const Size whole = axis.extent / axis.step(), inner_begin = axis.interior_begin, inner_end = axis.interior_end;
    if (inner_begin == inner_end) return builder_.loop(begin, end, whole, body);
    for (const auto& [first, last] :
         {std::pair<Size, Size>{0, inner_begin}, {inner_begin, inner_end}, {larger(inner_begin, inner_end), whole}}) {
      if (first == last) continue;
      if (first + 1 == last && builder_.at(end).code == Code::Constant) {
        visit(spread(tile, axis, {first * axis.step()}, axis.step()));
      } else {
        builder_.loop(builder_.apply(Op::Max, begin, builder_.integer(first)),
                      builder_.apply(Op::Min, end, builder_.integer(last)), SizeRange{first, last - 1}, body);
      }
    }
  }

  void sweep_remainder(const Axis& axis, const Tile& tile, const TileVisitor& visit) {
    if (axis.is_open()) return sweep_up_to_limit(axis, tile, visit);
    const int64_t remainder = axis.extent % axis.step();
    if (remainder) visit(spread(tile, axis, {axis.extent - remainder}, remainder));
  }

  // What follows the whole tiles, a vector at a time.
  void sweep_up_to_limit(const Axis& axis, const Tile& tile, const TileVisitor& visit) {
    if (axis.step() == 1) return;
    const Reg begin = builder_.apply(Op::Mul, whole_tiles(axis), builder_.constant(axis.unroll));
    builder_.loop(begin, builder_.divided_up(limit_of(axis), axis.lanes), (axis.extent + axis.lanes - 1) / axis.lanes,
                  [&](Reg counter) {
                    Tile points = spread(tile, axis, Index::of(counter) * axis.lanes, axis.lanes);
                    if (axis.lanes > 1) {
                      const Reg positions = builder_.value_of(points[0].indices[axis.dim], axis.lanes);
                      for (Point& point : points)
                        point.mask = builder_.apply(Op::Lt, {positions, limit_of(axis)}, DType::Bool);
                    }
                    visit(points);
                  });
  }

  void sweep(const Axis& axis, const Tile& tile, const TileVisitor& visit) {
    const Size whole = axis.extent / axis.step();
    if (whole == 1 && !axis.is_limited) {
      visit(spread(tile, axis, {}, axis.step()));
    } else if (whole != 0) {
      sweep_tiles(axis, tile, builder_.constant(0), whole_tiles(axis), visit);
    }
    sweep_remainder(axis, tile, visit);
  }

  void sweep_shard(const Axis& axis, const Tile& tile, const TileVisitor& visit) {
    const Reg whole = whole_tiles(axis);
    Reg begin = builder_.shard_begin(), end = builder_.shard_end();
    if (axis.is_open()) {
      // The shards divide the tiles that there are, not those of the bound.
      for (Reg* edge : {&begin, &end}) {
        *edge =
            builder_.divided(builder_.apply(Op::Mul, *edge, builder_.divided_up(limit_of(axis), axis.step())), shards_);
      }
    } else if (axis.extent % axis.step() == 0) {
      return sweep_tiles(axis, tile, begin, end, visit);
    }
    sweep_tiles(axis, tile, begin, builder_.apply(Op::Min, end, whole), visit);
    // This runs once in the shard that holds the remainder, and in no other.
    builder_.loop(builder_.apply(Op::Max, begin, whole), end, (axis.extent + axis.step() - 1) / axis.step(),
                  [&](Reg) { sweep_remainder(axis, tile, visit); });
  }

  void write_kept_loops(size_t level, const Tile& tile) {
    if (level < schedule_.kept.size()) {
      const TileVisitor inner = [&](const Tile& points) { write_kept_loops(level + 1, points); };
      return level == 0 && shards_ > 1 ? sweep_shard(schedule_.kept[0], tile, inner)
                                       : sweep(schedule_.kept[level], tile, inner);
    }
    if (nest_.reduction) return write_reduction(tile);
    for (const Point& point : tile) running_axis_ ? write_running_results(point) : write_result(point, kNone);
  }

  // `reduced` is the reduction's result at this point, if there is one.
  void write_result(const Point& point, Reg reduced) {
    Indices indices = point.indices;
    const Lanes lanes = lanes_at(point);
    if (nest_.reduction) {
      indices.clear();
      for (int64_t dim = 0; dim < std::ssize(extents_); ++dim) {
        if (!contains(nest_.reduction->as<attr::Reduce>().dims, dim)) indices.push_back(point.indices[dim]);
      }
      indices = before_split(nest_.value.shape(), nest_.reduction->type().shape, indices);
    }
    Evaluator evaluator = evaluator_at(point);
    evaluator.assume(nest_.reduction, reduced);
    Reg value = evaluator.evaluate(nest_.value, indices);
    Index address = address_in(nest_.destination, indices);
    for (const auto& [index, highest, stride, is_in_bounds] : nest_.displacements) {
      address = address + evaluator.evaluate_index(index, indices, highest, is_in_bounds) * stride;
    }
    context_.record_access({address, Purpose::Store, nest_.value.dtype()});
    if (nest_.combiner != Op::Copy && nest_.running_dim < 0) {
      value = builder_.apply(nest_.combiner, builder_.load(0, nest_.value.dtype(), address, lanes, lanes.mask, true),
                             value);
    }
    builder_.store(0, address, lanes, value);
  }

  Reg converted(Reg value, DType dtype) {
    return builder_.at(value).dtype == dtype ? value : builder_.apply(Op::Convert, {value}, dtype);
  }

  Reg identity(Op combiner, DType dtype) {
    return builder_.splat(builder_.constant(identity_of(combiner, dtype), dtype), schedule_.lanes);
  }

  // torch keeps a running float32 result in float64.
  void write_running_results(const Point& start) {
    const DType dtype = nest_.value.dtype(), wide = is_float(dtype) ? DType::Float64 : dtype;
    const Reg running = builder_.variable(identity(nest_.combiner, wide));
    sweep(*running_axis_, {start}, [&](const Tile& points) {
      for (const Point& point : points) {
        const Reg element = converted(evaluator_at(point).evaluate(nest_.value, point.indices), wide);
        const Reg result = builder_.apply(nest_.combiner, builder_.read(running), element);
        builder_.write(running, result);
        builder_.store(0, address_in(nest_.destination, point.indices), lanes_at(point), converted(result, dtype));
      }
    });
  }

  struct Accumulator {
    std::vector<Reg> partial;  // variables
    Reg total = kNone;         // a float64 variable, in a long sum
  };

  void write_reduction(const Tile& tile) {
    const Op combiner = nest_.reduction->as<attr::Reduce>().combiner;
    const DType dtype = nest_.reduction->type().dtype;
    const int blocked_level = combiner == Op::Add && dtype == DType::Float32 ? level_to_block() : -1;
    std::vector<Accumulator> accumulators(tile.size());
    for (Accumulator& accumulator : accumulators) {
      for (int k = 0; k < schedule_.partial_results; ++k)
        accumulator.partial.push_back(builder_.variable(identity(combiner, dtype)));
      if (blocked_level >= 0) accumulator.total = builder_.variable(identity(combiner, DType::Float64));
    }
    write_reduced_loops(0, blocked_level, tile, accumulators);

    for (size_t k = 0; k < tile.size(); ++k) {
      const Accumulator& sum = accumulators[k];
      Reg result = blocked_level < 0 ? join_partial_results(sum)
                   : is_often_short(blocked_level)
                       ? builder_.apply(Op::Add, converted(builder_.read(sum.total), dtype), join_partial_results(sum))
                       : total_of(sum);
      if (schedule_.reduces_lanes()) result = builder_.across(combiner, result);
      write_result(tile[k], converted(result, dtype));
    }
  }

  Reg join_partial_results(const Accumulator& accumulator) {
    std::vector<Reg> results;
    for (const Reg variable : accumulator.partial) results.push_back(builder_.read(variable));
    for (size_t next = 0; next + 1 < results.size(); next += 2) {
      results.push_back(builder_.apply(nest_.reduction->as<attr::Reduce>().combiner, results[next], results[next + 1]));
    }
    return results.back();
  }

  Reg total_of(const Accumulator& accumulator) {
    return builder_.apply(Op::Add, builder_.read(accumulator.total),
                          converted(join_partial_results(accumulator), DType::Float64));
  }

  // Then the last block, which may be the only one, stays in float32.
  bool is_often_short(int level) const { return level == 0 && schedule_.reduced[0].extent.is_symbolic(); }

  void add_to_totals(const std::vector<Accumulator>& accumulators) {
    for (const Accumulator& accumulator : accumulators) {
      builder_.write(accumulator.total, total_of(accumulator));
      for (const Reg variable : accumulator.partial) builder_.write(variable, identity(Op::Add, DType::Float32));
    }
  }

  int64_t terms_inside(int level) const {
    int64_t terms = 1;
    for (size_t inner = level + 1; inner < schedule_.reduced.size(); ++inner) terms *= schedule_.reduced[inner].tiles();
    return terms;
  }

  // The innermost reduced loop that gives an accumulator too many terms, or -1.
  int level_to_block() const {
    int level = static_cast<int>(schedule_.reduced.size()) - 1;
    while (level >= 0 && !schedule_.reduced[level].extent.is_symbolic() &&
           terms_inside(level - 1) <= 2 * kTermsPerBlock)
      --level;
    return level;
  }

  void write_reduced_loops(int level, int blocked_level, const Tile& tile,
                           const std::vector<Accumulator>& accumulators) {
    if (level == std::ssize(schedule_.reduced)) return accumulate(tile, accumulators);
    const Axis& axis = schedule_.reduced[level];
    const TileVisitor inner = [&](const Tile& points) {
      write_reduced_loops(level + 1, blocked_level, points, accumulators);
    };
    if (level != blocked_level) return sweep(axis, tile, inner);

    const int64_t block = std::max<int64_t>(1, kTermsPerBlock / terms_inside(level));
    const Size blocks = (axis.extent / axis.step() + block - 1) / block;
    const Reg whole = whole_tiles(axis);
    const bool keeps_last = is_often_short(level);
    const Reg count = keeps_last       ? builder_.divided(whole, block)
                      : axis.is_open() ? builder_.divided_up(whole, block)
                                       : builder_.constant(blocks);
    builder_.loop(builder_.constant(0), count, blocks, [&](Reg counter) {
      const Index begin = Index::of(counter) * block;
      const Reg end = builder_.apply(Op::Min, builder_.value_of(begin + block, 1), whole);
      sweep_tiles(axis, tile, builder_.value_of(begin, 1), end, inner);
      add_to_totals(accumulators);
    });
    if (keeps_last) sweep_tiles(axis, tile, builder_.apply(Op::Mul, count, builder_.constant(block)), whole, inner);
    sweep_remainder(axis, tile, inner);
  }

  // The factors of a float sum's terms, if they are a product that is computed here.
  const Node* fused_product() const {
    const Value& terms = nest_.reduction->operands[0];
    const bool fuses = may_fuse_ && nest_.reduction->as<attr::Reduce>().combiner == Op::Add && terms.op() == Op::Mul &&
                       is_float(terms.dtype()) && !context_.places.contains(terms);
    return fuses ? terms.node.get() : nullptr;
  }

  // The points of each accumulator are next to each other in `tile`.
  void accumulate(const Tile& tile, const std::vector<Accumulator>& accumulators) {
    const size_t terms_each = tile.size() / accumulators.size();
    const DType dtype = nest_.reduction->type().dtype;
    for (size_t k = 0; k < tile.size(); ++k) {
      const Point& point = tile[k];
      Evaluator evaluator = evaluator_at(point);
      const std::vector<Reg>& partial = accumulators[k / terms_each].partial;
      const Reg variable = partial[k % terms_each % partial.size()];
      const Reg before = builder_.read(variable);
      Reg after;
      if (const Node* product = fused_product()) {
        const Reg left = evaluator.evaluate(product->operands[0], point.indices);
        after =
            builder_.apply(Op::MulAdd, {left, evaluator.evaluate(product->operands[1], point.indices), before}, dtype);
      } else {
        const Reg term = evaluator.evaluate(nest_.reduction->operands[0], point.indices);
        after = builder_.apply(nest_.reduction->as<attr::Reduce>().combiner, before, term);
      }
      if (schedule_.reduces_lanes() && point.active < schedule_.lanes) {
        const Reg lane = builder_.value_of({.per_lane = 1}, schedule_.lanes);
        const Reg counts = builder_.apply(Op::Lt, {lane, builder_.constant(point.active)}, DType::Bool);
        after = builder_.apply(Op::Select, {counts, after, before}, dtype);
      }
      if (schedule_.reduces_lanes() && point.mask != kNone) {
        after = builder_.apply(Op::Select, {point.mask, after, before}, dtype);
      }
      builder_.write(variable, after);
    }
  }

  const bool may_fuse_;
  const Nest& nest_;
  KernelContext context_;
  FunctionBuilder& builder_;
  const Shape extents_;
  Schedule schedule_;
  std::optional<Axis> running_axis_;
  int64_t shards_ = 1;
};

}  // namespace

std::pair<Function, std::vector<BufferId>> build_kernel(const Nest& nest, const ValueMap<Place>& places,
                                                        const Target& target) {
  NestWriter trial(nest, places, target), writer(nest, places, target);
  auto [kernel, buffers] = writer.write(choose_schedule(trial.access_pattern(), target));
  if (Sweep sweep; trial.written_rows && writer.set_rows_of_shards(sweep)) {
    sweep.written = *trial.written_rows;
    for (Slot slot = 0; slot < std::ssize(buffers); ++slot) {
      if (const auto& reach = trial.reaches[buffers[slot]]) sweep.reaches[slot] = *reach;
    }
    kernel.sweep = std::move(sweep);
  }
  return {std::move(kernel), std::move(buffers)};
}

}  // namespace tx::loop
