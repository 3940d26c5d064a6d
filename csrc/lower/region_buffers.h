// Chooses the buffer of each value of one region, and overwrites those whose contents are no longer needed.
#pragma once

#include <set>

#include "lower/fusion.h"
#include "lower/program_writer.h"

namespace tx::loop {

inline Place dense(BufferId buffer, const Shape& shape) { return {buffer, dense_strides(shape)}; }

// The operand whose memory `value` can take over, if any.
const Value* in_place_source(const Value& value);

class RegionBuffers {
 public:
  RegionBuffers(const Region& region, bool is_in_loop, const Fusion& fusion, ProgramWriter& writer,
                ValueMap<Place>& places);

  // Lets the region overwrite a buffer once it has read what is in there now, and has passed a node's stamp.
  void own(BufferId buffer, uint64_t not_before = 0) {
    busy_until_[buffer] = std::max(last_reads_of_buffers_[buffer], not_before);
  }
  // The same for a buffer in which it reads `content` alone.
  void own_after(BufferId buffer, const Value& content) { busy_until_[buffer] = last_reads_[content]; }
  // Asks that a result be computed straight into an owned buffer.
  void prefer(const Value& result, BufferId buffer);

 protected:
  void start_step(const Node& node, const Step& step) { now_ = node.stamp, step_ = &step; }

  BufferId buffer_of(const Value& value) const { return places_.at(value).buffer; }
  bool owns(BufferId buffer) const { return busy_until_.contains(buffer); }
  // Whether it is owned, and no step after the current one needs what it holds.
  bool is_unread_later(BufferId buffer) const { return is_unread_from(now_ + 1, buffer); }
  // Whether the current step can also write there as it goes.
  bool can_overwrite(BufferId buffer) const;

  BufferId new_buffer(const Type& type, bool is_in_loop);
  // Keeps a buffer from being chosen twice for the results of one step.
  BufferId claim(BufferId buffer);
  // For a step that writes before it has read everything.
  BufferId choose_idle_buffer(const Value& value);
  // For one that may write each element over those that it is computed from.
  Place choose_place(const Value& value, const Sizes& strides);

  // Records that `place` holds `value` from now on.
  void settle(const Value& value, const Place& place);
  void settle(const Value& value, BufferId buffer) { settle(value, dense(buffer, value.shape())); }

  const Region& region_;
  const bool is_in_loop_;
  ProgramWriter& writer_;
  ValueMap<Place>& places_;
  const Step* step_ = nullptr;

 private:
  using Moment = uint64_t;  // the stamp of a node

  bool is_unread_from(Moment moment, BufferId buffer) const;

  ValueMap<Moment> last_reads_;
  std::unordered_map<BufferId, Moment> last_reads_of_buffers_;  // of what they hold as the region starts
  std::unordered_map<BufferId, Moment> busy_until_;             // has the buffers that this region may write
  ValueMap<BufferId> preferred_;
  std::set<BufferId> reserved_;  // for the values that prefer them
  Moment now_ = 0;
};

}  // namespace tx::loop
