#include "lower/build_program.h"

#include <algorithm>
#include <climits>
#include <map>
#include <set>
#include <utility>

#include "ir/resize.h"
#include "lower/aten_call.h"
#include "lower/fusion.h"
#include "lower/layout_writer.h"
#include "lower/program_writer.h"
#include "lower/region_buffers.h"
#include "lower/storage_order.h"
#include "support/error.h"

namespace tx::loop {
namespace {

// The limits of a step's loops, which are those of its reduction's operand if it has one.
Limits loop_limits(const Step& step) {
  if (!step.reduction) return step.limits;
  const Limits kept = after_reshape(step.limits, step.node->type().shape, step.reduction->type().shape);
  Limits limits = step.term_limits;
  limits.resize(step.reduction->operands[0].type().rank());
  for (int64_t dim = 0, next = 0; dim < std::ssize(limits); ++dim) {
    if (!contains(step.reduction->as<attr::Reduce>().dims, dim)) limits[dim] = kept[next++];
  }
  return limits;
}

// Shared by all regions.
struct Shared {
  const LoopPlans& plans;
  Fusion fusion;
  ProgramWriter writer;
  const AllocationPolicy& policy;
  StorageOrder order;
  bool has_streams = false;
  ValueMap<Place> places;
  int outermost_body = INT_MAX;  // the depth of the outermost loop body around the current step
};

struct Move {
  Value source;
  Place destination;
};

class RegionWriter : public RegionBuffers {
 public:
  RegionWriter(Shared& shared, const Region& region, bool is_in_loop)
      : RegionBuffers(region, is_in_loop, shared.fusion, shared.writer, shared.places), shared_(shared) {}

  void write_steps() {
    for (const NodePtr& node : region_.nodes) {
      const auto step = shared_.fusion.find(node.get());
      if (step == shared_.fusion.end()) continue;
      start_step(*node, step->second);
      write_step(node);
    }
  }

  // All at once: no move sees what another has written.
  void write_moves(std::vector<Move> moves) {
    std::erase_if(moves, [&](const Move& move) {
      const Place& source = places_.at(move.source);
      return source.buffer == move.destination.buffer && source.strides == move.destination.strides;
    });
    // Those into a buffer that no move reads go first, and then their sources need no saving.
    std::set<BufferId> read;
    for (const Move& move : moves) read.insert(buffer_of(move.source));
    std::erase_if(moves, [&](const Move& move) {
      if (!read.contains(move.destination.buffer))
        writer_.launch({move.source, move.destination}, places_, is_in_loop_);
      return !read.contains(move.destination.buffer);
    });
    std::set<BufferId> overwritten;
    for (const Move& move : moves) overwritten.insert(move.destination.buffer);
    std::vector<Place> sources;
    for (const Move& move : moves) {
      const Place& source = places_.at(move.source);
      sources.push_back(overwritten.contains(source.buffer) ? dense(copy_to_temporary(move.source), move.source.shape())
                                                            : source);
    }
    for (size_t k = 0; k < moves.size(); ++k) {
      writer_.launch({moves[k].source, moves[k].destination}, {{moves[k].source, sources[k]}}, is_in_loop_);
    }
  }

 private:
  void write_step(const NodePtr& node) {
    const Value value{node};
    switch (node->op) {
      case Op::While: return write_loop(node);
      case Op::Cond: return write_cond(node);
      case Op::Call: return write_call(node);
      case Op::Dot: return write_product(value);
      case Op::Aten: return write_aten_call(value);
      case Op::Raw: return write_raw(value);
      case Op::StreamLayout: return write_reducing_stream(value);
      case Op::Order: return write_ordering(value);
      case Op::Concat: return write_concat(value);
      case Op::UpdateSlice:
      case Op::UpdateWindow:
      case Op::Scatter: return write_update(value);
      case Op::Reshape: return settle(value, dense_buffer_of(node->operands[0]));
      case Op::Undefined: return settle(value, new_buffer(value.type(), false));
      case Op::Check:
        writer_.entry.ordered({.code = Code::Require,
                               .operands = {load(node->operands[0]), load(node->operands[1])},
                               .number = node->as<attr::Effect>().handler});
        return;
      default: break;
    }
    const Place place = is_kept_in_loop(*node)
                            ? dense(writer_.allocate(value.type(), step_->limits, places_), value.shape())
                            : choose_place(value, shared_.order.strides_of(value));
    Nest nest{.value = value, .destination = place, .reduction = step_->reduction, .limits = loop_limits(*step_)};
    if (node->op == Op::Cumulative) {
      nest.value = node->operands[0];
      nest.combiner = node->as<attr::Cumulative>().combiner;
      nest.running_dim = node->as<attr::Cumulative>().dim;
    }
    launch(nest);
    settle(value, place);
  }

  bool is_kept_in_loop(const Node& node) const {
    const auto varying = std::ranges::find_if(
        step_->limits, [&](const Value& limit) { return limit.node && limit.node->depth >= shared_.outermost_body; });
    if (varying == step_->limits.end() || !shared_.policy) return false;
    const VaryingBuffer buffer{str(name_of(node.op), " of up to ", node.type().text()), node.location,
                               varying->node->location};
    return shared_.policy(buffer) == loop::LoopAllocations::Keep;
  }

  Reg load(const Value& scalar) { return writer_.load(scalar, places_); }

  LayoutWriter layouts() { return {writer_, places_, is_in_loop_}; }

  void launch(const Nest& nest) {
    shared_.has_streams ? layouts().launch(nest) : writer_.launch(nest, places_, is_in_loop_);
  }

  bool is_dense(const Value& value) const { return tx::is_dense(value.shape(), places_.at(value).strides); }

  BufferId copy_to(BufferId buffer, const Value& value) {
    launch({value, dense(buffer, value.shape())});
    return buffer;
  }

  BufferId copy_to_temporary(const Value& value) { return copy_to(new_buffer(value.type(), is_in_loop_), value); }
  BufferId dense_buffer_of(const Value& value) { return is_dense(value) ? buffer_of(value) : copy_to_temporary(value); }

  Place copy_with_strides(const Value& value, const Sizes& strides) {
    const Place place{new_buffer(value.type(), is_in_loop_), strides};
    launch({value, place});
    return place;
  }

  bool has_strides(const Value& value, const Sizes& strides) const {
    return lie_alike(value.shape(), places_.at(value).strides, value.shape(), strides);
  }

  // A buffer that holds `source` now and that `result` may overwrite.
  BufferId take_or_copy(const Value& source, const Value& result) {
    if (source.op() == Op::Undefined) return choose_idle_buffer(result);
    if (is_dense(source) && can_overwrite(buffer_of(source))) return claim(buffer_of(source));
    return copy_to(choose_idle_buffer(result), source);
  }

  bool has_stored_indices(const Node& update) const {
    return std::all_of(update.operands.begin() + 2, update.operands.end(), [&](const Value& index) {
      return index.op() == Op::Constant || index.op() == Op::Size ||
             (places_.contains(index) && buffer_of(index) != buffer_of(update.operands[0]));
    });
  }

  void write_update(const Value& value) {
    const Node& node = *value.node;
    const Value &old = node.operands[0], &part = node.operands[1];
    // Where the new part is computed from other elements of the tensor, storing it first saves a copy of them all.
    Step without_part;
    if (is_unread_later(buffer_of(old)) && !can_overwrite(buffer_of(old)) && !places_.contains(part) &&
        2 * part.type().usual_elements() < old.type().usual_elements() && has_stored_indices(node)) {
      const Place place = dense(new_buffer(part.type(), is_in_loop_), part.shape());
      launch({.value = part, .destination = place, .limits = step_->limits});
      places_[part] = place;
      without_part.limits = step_->limits;
      step_ = &without_part;
    }
    const BufferId buffer = take_or_copy(old, value);
    const Shape& shape = value.shape();
    const Sizes strides = dense_strides(shape);
    Nest nest{.value = node.operands[1],
              .destination = {buffer},
              .combiner = node.op == Op::Scatter ? node.as<attr::Scatter>().combiner : Op::Copy,
              .limits = step_->limits};
    if (node.op == Op::Scatter) nest.destination.strides.resize(node.operands[2].shape().size());
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      const Ints& indexed = node.op == Op::Scatter ? node.as<attr::Scatter>().dims : limited_dims_of(node);
      if (node.op != Op::Scatter) {
        const int64_t step = node.as<attr::Update>().steps[dim];
        const Size span = contains(indexed, dim) ? Size(1) : (nest.value.shape()[dim] - 1) * step + 1;
        nest.destination.strides.push_back(strides[dim] * step);
        nest.displacements.push_back({node.operands[2 + dim], shape[dim] - span, strides[dim],
                                      contains(node.as<attr::Update>().in_bounds, dim)});
      } else if (const auto found = std::ranges::find(indexed, dim); found != indexed.end()) {
        nest.displacements.push_back({node.operands[2 + (found - indexed.begin())], shape[dim] - 1, strides[dim],
                                      contains(node.as<attr::Scatter>().in_bounds, dim)});
      } else {
        nest.destination.strides.push_back(strides[dim]);
      }
    }
    launch(nest);
    if (step_ == &without_part) places_.erase(part);
    settle(value, buffer);
  }

  void write_concat(const Value& value) {
    const int64_t dim = value.as<attr::Concat>().dim;
    const Place whole{choose_idle_buffer(value), shared_.order.strides_of(value)};
    Place destination = whole;
    for (const Value& part : value.node->operands) {
      launch({part, destination});
      destination.offset += part.shape()[dim] * destination.strides[dim];
    }
    settle(value, whole);
  }

  void write_product(const Value& value) {
    const auto place_of = [&](const Value& operand) {
      const Place& stored = places_.at(beneath_transpose(operand));
      Place place = stored;
      for (size_t dim = 0; operand.op() == Op::Transpose && dim < place.strides.size(); ++dim) {
        place.strides[dim] = stored.strides[operand.as<attr::Transpose>().dims[dim]];
      }
      return place;
    };
    const BufferId result = choose_idle_buffer(value);
    writer_.append(MatrixProduct{place_of(value.operand(0)), place_of(value.operand(1)), result,
                                 value.operand(0).type(), value.shape().back()});
    settle(value, result);
  }

  void write_aten_call(const Value& value) {
    AtenCall call{{choose_idle_buffer(value)}, value.as<attr::Aten>().name, describe_aten_call(*value.node)};
    for (const Value& operand : value.node->operands) call.buffers.push_back(dense_buffer_of(operand));
    settle(value, call.buffers[0]);
    writer_.append(std::move(call));
  }

  void write_raw(const Value& value) {
    // Only a parameter still has a layout in its type, and its memory already holds the result.
    const BufferId buffer = value.operand(0).type().layout ? buffer_of(value.operand(0)) : choose_idle_buffer(value);
    layouts().write_raw(value, buffer);
    settle(value, buffer);
  }

  void write_reducing_stream(const Value& value) {
    const BufferId buffer = choose_idle_buffer(value);
    layouts().write_reducing_stream(value, buffer);
    settle(value, buffer);
  }

  void write_ordering(const Value& value) {
    const Value& keys = value.operand(0);
    const Ordering ordering{dense_buffer_of(keys), choose_idle_buffer(value), keys.type(), value.shape().back(),
                            value.as<attr::Order>().is_descending};
    writer_.append(ordering);
    settle(value, ordering.positions);
  }

  void write_call(const NodePtr& node) {
    HostCall call{.handler = node->as<attr::Effect>().handler, .name = node->as<attr::Effect>().name};
    for (const Value& operand : node->operands) call.buffers.push_back(dense_buffer_of(operand));
    for (const Value& result : results_of(node)) {
      call.buffers.push_back(choose_idle_buffer(result));
      settle(result, call.buffers.back());
    }
    writer_.append(std::move(call));
  }

  void write_cond(const NodePtr& node) {
    const Values results = results_of(node);
    std::vector<BufferId> buffers;
    for (const Value& result : results) {
      const Value* source = in_place_source(result);
      const bool is_taken = source && !cost::is_small(result.type()) && places_.contains(*source) &&
                            is_dense(*source) && is_unread_later(buffer_of(*source));
      buffers.push_back(is_taken ? claim(buffer_of(*source)) : choose_idle_buffer(result));
    }
    writer_.entry.open({Code::If, DType::Bool, 1, {load(node->operands[0])}});
    for (const int side : {0, 1}) {
      const Region& region = node->regions[side];
      if (side == 1) writer_.entry.open_otherwise();
      RegionWriter inner(shared_, region, is_in_loop_);
      std::vector<Move> moves;
      for (size_t k = 0; k < results.size(); ++k) {
        inner.own(buffers[k]);
        inner.prefer(region.results[k], buffers[k]);
        moves.push_back({region.results[k], dense(buffers[k], results[k].shape())});
      }
      writer_.scoped([&] { inner.write_steps(), inner.write_moves(std::move(moves)); });
    }
    writer_.entry.close();
    for (size_t k = 0; k < results.size(); ++k) settle(results[k], buffers[k]);
  }

  void write_loop(const NodePtr& node) {
    const Values results = results_of(node);
    const ValueMap<Place> replaced = turn_what_is_read();
    std::vector<BufferId> carries;
    for (size_t k = 0; k < results.size(); ++k) {
      places_[node->arguments[k]] = place_of_carry(*node, results[k]);
      carries.push_back(buffer_of(node->arguments[k]));
    }

    const int outer_body = std::exchange(shared_.outermost_body, std::min(shared_.outermost_body, node->depth + 1));
    const auto plan = shared_.plans.find(node.get());
    plan == shared_.plans.end() ? write_while(*node, carries) : write_counted(*node, plan->second, carries);
    shared_.outermost_body = outer_body;
    for (const auto& [value, place] : replaced) places_[value] = place;
    for (size_t k = 0; k < results.size(); ++k) settle(results[k], Place(places_.at(node->arguments[k])));
  }

  // Returns the rotations. The loop itself advances `counter`.
  std::vector<Rotation> write_body(const Node& node, const std::vector<BufferId>& carries, const Value& counter = {}) {
    const Region& body = node.regions[1];
    RegionWriter inner(shared_, body, true);
    for (size_t k = 0; k < carries.size(); ++k) {
      if (node.arguments[k] == counter) continue;
      inner.own_after(carries[k], node.arguments[k]);
      inner.prefer(body.results[k], carries[k]);
    }
    std::vector<Rotation> rotations;
    writer_.scoped([&] { inner.write_steps(), rotations = inner.hand_over(carries, node.arguments, counter); });
    return rotations;
  }

  void write_while(const Node& node, const std::vector<BufferId>& carries) {
    writer_.entry.open({Code::While});
    writer_.scoped([&] { RegionWriter(shared_, node.regions[0], true).write_steps(); });
    writer_.entry.ordered({Code::LeaveUnless, DType::Bool, 1, {load(node.regions[0].results[0])}});
    writer_.entry.close(std::make_shared<Loop>(Loop{.rotations = write_body(node, carries), .carries = carries}));
  }

  void write_counted(const Node& node, const LoopPlan& plan, const std::vector<BufferId>& carries) {
    FunctionBuilder& entry = writer_.entry;
    const Value& counter = plan.counted.counter;
    const Reg first = load(counter), last = entry.apply(Op::Max, load(plan.counted.end), first);
    Reg begin = first, end = load(plan.counted.end);
    if (plan.pivot) std::tie(begin, end) = open_pieces(*plan.pivot, first, last);

    const bool was_in_lanes = std::exchange(writer_.is_in_lanes, writer_.is_in_lanes || plan.lanes > 1);
    // A buffer of the body's own, so that steps which run together do not share it.
    const BufferId outer = std::exchange(places_.at(counter).buffer, writer_.temporary(counter.type(), true));
    entry.store(buffer_of(counter), {}, {}, entry.open({Code::For, DType::Int64, 1, {begin, end}}));
    Loop loop{.most_steps = plan.most_steps, .usual_steps = plan.usual_steps, .skew = plan.skew, .carries = carries};
    loop.rotations = write_body(node, carries, counter);
    ValueSet seen;
    const bool is_in_place = std::ranges::all_of(count_up(std::ssize(carries)), [&](int64_t k) {
      return node.arguments[k] == counter || stays_in(node.regions[1].results[k], carries[k], seen);
    });
    if (is_in_place && loop.rotations.empty()) {
      loop.lanes = plan.lanes, loop.copies = plan.copies;
      loop.sweep = sweep_of(plan);
      if (plan.is_independent) loop.sharing = plan.is_uneven ? Sharing::Interleaved : Sharing::IfFaster;
    }
    entry.close(std::make_shared<Loop>(std::move(loop)));
    writer_.is_in_lanes = was_in_lanes;
    if (plan.pivot) entry.close(std::make_shared<Loop>(Loop{.most_steps = 3, .usual_steps = 1, .carries = carries}));
    entry.store(places_.at(counter).buffer = outer, {}, {}, last);
  }

  std::optional<Sweep> sweep_of(const LoopPlan& plan) const {
    Sweep sweep{.written = {INT64_MAX, INT64_MIN}};
    const auto widen = [](Range& range, int64_t row) {
      range = {std::min(range.lowest, row), std::max(range.highest, row)};
    };
    for (const auto& [tensor, offset, is_write] : plan.row_accesses) {
      if (!places_.contains(tensor) || !is_dense(tensor) || tensor.shape().is_symbolic()) return std::nullopt;
      const int64_t pitch = dense_strides(tensor.shape())[0];
      Sweep::Reach& reach =
          sweep.reaches.emplace(buffer_of(tensor), Sweep::Reach{{offset, offset}, pitch}).first->second;
      if (reach.pitch != pitch) return std::nullopt;
      widen(reach.rows, offset);
      if (is_write) widen(sweep.written, offset);
    }
    return sweep.written.lowest <= sweep.written.highest ? std::optional(sweep) : std::nullopt;
  }

  // Opens a loop over the steps before the pivot, the pivot, and those after it. Returns the bounds of each.
  std::pair<Reg, Reg> open_pieces(const LoopPlan::Pivot& pivot, Reg begin, Reg end) {
    FunctionBuilder& entry = writer_.entry;
    Index position{pivot.constant};
    for (const auto& [value, factor] : pivot.terms) position = position + Index::of(load(value)) * factor;
    const Reg piece = entry.open({Code::For, DType::Int64, 1, {entry.constant(0), entry.constant(3)}});
    const auto edge = [&](int64_t offset) {
      const Reg at = entry.value_of(position + Index::of(piece) + offset);
      return entry.apply(Op::Min, entry.apply(Op::Max, at, begin), end);
    };
    return {entry.select(entry.less(piece, entry.constant(1)), begin, edge(-1)),
            entry.select(entry.less(piece, entry.constant(2)), edge(0), end)};
  }

  // Whether it, and all that it was updated from, lies in the buffer. Only then is a write of one element no more.
  bool stays_in(const Value& value, BufferId buffer, ValueSet& seen) const {
    if (!seen.insert(value).second) return true;
    const Node& node = *value.node;
    if (!places_.contains(value) || buffer_of(value) != buffer) return false;
    const auto stays = [&](const Value& other) { return stays_in(other, buffer, seen); };
    if (node.op == Op::Cond)
      return stays(node.regions[0].results[value.index]) && stays(node.regions[1].results[value.index]);
    if (node.op == Op::While) return stays(node.operands[value.index]) && stays(node.regions[1].results[value.index]);
    return node.op == Op::Argument || (kind_of(node.op) == OpKind::Update && stays(node.operands[0]));
  }

  // Gives the current loop copies in a better order. Returns the places that hold again after it.
  ValueMap<Place> turn_what_is_read() {
    ValueMap<Place> replaced;
    for (const Step::Read& read : step_->reads) {
      const Value& value = read.value;
      if (!shared_.order.is_worth_copying_to_soa(value) || has_strides(value, soa_strides(value.shape()))) continue;
      replaced[value] = places_.at(value);
      places_[value] = copy_with_strides(value, soa_strides(value.shape()));
    }
    return replaced;
  }

  Place place_of_carry(const Node& loop, const Value& result) {
    const Value& initial = loop.operands[result.index];
    const Sizes strides = shared_.order.strides_of(loop.arguments[result.index]);
    if (cost::is_small(initial.type()))
      return dense(copy_to(new_buffer(initial.type(), true), initial), initial.shape());
    if (tx::is_dense(initial.shape(), strides)) return {take_or_copy(initial, result), strides};
    const bool is_taken = has_strides(initial, strides) && can_overwrite(buffer_of(initial));
    return is_taken ? Place{claim(buffer_of(initial)), strides} : copy_with_strides(initial, strides);
  }

  // Makes a loop body's results the next step's carries: small ones by copying, large ones by rotation.
  std::vector<Rotation> hand_over(const std::vector<BufferId>& carries, const Values& arguments, const Value& counter) {
    const auto strides_of = [&](size_t k) { return places_.at(arguments[k]).strides; };
    const auto is_in_place = [&](size_t k) {
      return arguments[k] == counter ||
             (buffer_of(region_.results[k]) == carries[k] && has_strides(region_.results[k], strides_of(k)));
    };
    std::vector<Move> moves;
    std::map<BufferId, BufferId> next;  // the buffer whose memory each carry takes
    std::set<BufferId> taken;
    for (size_t k = 0; k < carries.size(); ++k) {
      if (is_in_place(k)) taken.insert(carries[k]);
    }
    for (size_t k = 0; k < carries.size(); ++k) {
      const Value& result = region_.results[k];
      const BufferId source = buffer_of(result);
      if (is_in_place(k)) continue;
      if (cost::is_small(result.type())) {
        moves.push_back({result, dense(carries[k], result.shape())});
        continue;
      }
      const bool can_move = owns(source) && !taken.contains(source) && has_strides(result, strides_of(k));
      next[carries[k]] = can_move ? source : copy_with_strides(result, strides_of(k)).buffer;
      taken.insert(next[carries[k]]);
    }
    write_moves(std::move(moves));

    // A chain starts at a carry whose memory nobody takes and ends in scratch. What remains are cycles.
    std::vector<Rotation> rotations;
    for (const bool chains_only : {true, false}) {
      for (const BufferId first : carries) {
        if (!next.contains(first) || (chains_only && taken.contains(first))) continue;
        Rotation rotation{.bytes = writer_.buffer(first).type.bytes()};
        BufferId member = first;
        for (; next.contains(member); member = next.extract(member).mapped(), ++rotation.carries)
          rotation.ring.push_back(member);
        if (member != first) rotation.ring.push_back(member);
        rotations.push_back(std::move(rotation));
      }
    }
    return rotations;
  }

  Shared& shared_;
};

}  // namespace

Program build_program(const Computation& computation, const Target& target, const AllocationPolicy& policy) {
  const LoopPlans plans = plan_loops(computation, target);
  Shared shared{plans, fuse(computation, plans), ProgramWriter(target), policy, StorageOrder(computation)};
  for_each_node(computation.body, [&](const NodePtr& node) { shared.has_streams |= node->op == Op::Pull; });
  int64_t position = 0;
  for (const Value& parameter : computation.parameters) {
    const Sizes& strides = parameter.as<attr::Parameter>().strides;
    shared.places[parameter] = {shared.writer.caller_buffer(parameter.type(), position++),
                                strides.empty() ? dense_strides(parameter.shape()) : strides};
  }

  RegionWriter region(shared, computation.body, false);
  const Values& results = computation.body.results;
  const size_t outputs = computation.output_count();
  std::vector<Move> moves;
  for (size_t k = 0; k < results.size(); ++k) {
    moves.push_back(
        {results[k], k < outputs ? dense(shared.writer.caller_buffer(results[k].type(), position++), results[k].shape())
                                 : shared.places.at(computation.parameters[computation.written[k - outputs]])});
  }
  const std::vector<NodePtr>& nodes = computation.body.nodes;
  const auto commit = std::ranges::find_if(
      nodes, [](const NodePtr& node) { return node->op == Op::Call && node->as<attr::Effect>().name == kCommit; });
  // Written parameters come first, since an update in place must stay in their memory.
  for (auto move = moves.rbegin(); move != moves.rend(); ++move) {
    if (!is_dense(move->source.shape(), move->destination.strides)) continue;
    const bool is_parameter = moves.rend() - move > static_cast<ptrdiff_t>(outputs);
    region.own(move->destination.buffer, is_parameter && commit != nodes.end() ? (*commit)->stamp : 0);
    region.prefer(move->source, move->destination.buffer);
  }
  shared.writer.scoped([&] { region.write_steps(), region.write_moves(std::move(moves)); });
  Program program = shared.writer.finish();
  program.symbols_position = position;
  return program;
}

}  // namespace tx::loop
