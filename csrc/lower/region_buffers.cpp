#include "lower/region_buffers.h"

#include <algorithm>
#include <span>

#include "lower/storage_order.h"

namespace tx::loop {
namespace {

constexpr uint64_t kRegionEnd = UINT64_MAX;

std::span<const Value> unlisted_reads(const Node& node) {
  const bool has_one = kind_of(node.op) == OpKind::Update || node.op == Op::Cond;
  return std::span(node.operands).first(has_one ? 1 : node.arguments.size());
}

}  // namespace

const Value* in_place_source(const Value& value) {
  const Node& node = *value.node;
  if (kind_of(node.op) == OpKind::Update || node.op == Op::Reshape) return &node.operands[0];
  if (node.op == Op::While) return &node.operands[value.index];
  if (node.op != Op::Cond) return nullptr;
  for (const Region& branch : node.regions) {
    const Value* source = &branch.results[value.index];
    while (source && source->node->depth > node.depth) source = in_place_source(*source);
    if (source && source->type() == value.type() && source->op() != Op::Broadcast) return source;
  }
  return nullptr;
}

RegionBuffers::RegionBuffers(const Region& region, bool is_in_loop, const Fusion& fusion, ProgramWriter& writer,
                             ValueMap<Place>& places)
    : region_(region), is_in_loop_(is_in_loop), writer_(writer), places_(places) {
  for (const NodePtr& node : region.nodes) {
    const auto step = fusion.find(node.get());
    if (step == fusion.end()) continue;
    for (const Step::Read& read : step->second.reads) last_reads_[read.value] = node->stamp;
    for (const Value& operand : unlisted_reads(*node)) last_reads_[operand] = node->stamp;
  }
  for (const Value& result : region.results) last_reads_[result] = kRegionEnd;
  for (const auto& [value, last_read] : last_reads_) {
    const auto place = places_.find(value);
    if (place == places_.end()) continue;
    Moment& latest = last_reads_of_buffers_[place->second.buffer];
    latest = std::max(latest, last_read);
  }
}

void RegionBuffers::prefer(const Value& result, BufferId buffer) {
  reserved_.insert(buffer);
  for (const Value* value = &result; value && value->node->depth >= region_.depth; value = in_place_source(*value)) {
    if (!preferred_.emplace(*value, buffer).second) break;
  }
}

BufferId RegionBuffers::new_buffer(const Type& type, bool is_in_loop) {
  const BufferId buffer = writer_.temporary(type, is_in_loop);
  busy_until_[buffer] = 0;
  return buffer;
}

void RegionBuffers::settle(const Value& value, const Place& place) {
  places_[value] = place;
  if (const auto owned = busy_until_.find(place.buffer); owned != busy_until_.end()) {
    owned->second = std::max(owned->second, last_reads_[value]);
  }
}

bool RegionBuffers::is_unread_from(Moment moment, BufferId buffer) const {
  const auto owned = busy_until_.find(buffer);
  return owned != busy_until_.end() && owned->second < moment;
}

bool RegionBuffers::can_overwrite(BufferId buffer) const {
  return is_unread_later(buffer) && std::ranges::all_of(step_->reads, [&](const Step::Read& read) {
           return read.is_aligned || buffer_of(read.value) != buffer;
         });
}

BufferId RegionBuffers::claim(BufferId buffer) {
  busy_until_[buffer] = std::max(busy_until_[buffer], now_ + 1);
  return buffer;
}

BufferId RegionBuffers::choose_idle_buffer(const Value& value) {
  const auto preferred = preferred_.find(value);
  const bool is_idle = preferred != preferred_.end() && is_unread_from(now_, preferred->second);
  return claim(is_idle ? preferred->second : new_buffer(value.type(), is_in_loop_));
}

Place RegionBuffers::choose_place(const Value& value, const Sizes& strides) {
  const auto fits = [&](BufferId buffer) {
    return can_overwrite(buffer) && std::ranges::all_of(step_->reads, [&](const Step::Read& read) {
             const Place& place = places_.at(read.value);
             return place.buffer != buffer || lie_alike(read.value.shape(), place.strides, value.shape(), strides);
           });
  };
  const auto preferred = preferred_.find(value);
  if (preferred != preferred_.end() && fits(preferred->second)) return {preferred->second, strides};
  for (const Step::Read& read : step_->reads) {
    const BufferId buffer = buffer_of(read.value);
    if (read.is_aligned && read.value.dtype() == value.dtype() && writer_.buffer(buffer).space == Space::Arena &&
        !reserved_.contains(buffer) && fits(buffer)) {
      return {buffer, strides};
    }
  }
  return {new_buffer(value.type(), is_in_loop_), strides};
}

}  // namespace tx::loop
