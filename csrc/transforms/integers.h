// A graph's int64 scalars as affine expressions. What cannot be taken apart is an unknown.
#pragma once

#include <span>

#include "ir/counted_loop.h"
#include "support/affine.h"

namespace tx {

class Integers {
 public:
  virtual ~Integers() = default;

  const Affine& of(const Value& value);
  Affine of(const Size& size);
  const Value& value_of(int unknown) const { return unknowns_[unknown]; }
  // From now on its counter is taken to be in range, as it is in the body.
  void enter(const CountedLoop& loop) { loops_.emplace(loop.counter, loop); }

  // What follows if the bool scalar has this value.
  Constraints assuming(const Value& predicate, bool truth);
  // Adds what is known of each unknown in them, and of the unknowns in that.
  Constraints completed(Constraints constraints);

 protected:
  virtual std::optional<int64_t> known(const Value& value) const { return uniform_constant(value); }
  // Whether its arithmetic does not wrap.
  virtual bool is_exact(const Value&) const { return true; }
  virtual Constraints bounds_of(int unknown);

  ValueMap<Affine> forms_;

 private:
  Affine take_apart(const Value& value);

  Values unknowns_;
  std::map<std::pair<const void*, int64_t>, int> products_;  // the unknown of each product of symbols
  ValueMap<CountedLoop> loops_;                              // by counter
  int depth_ = 0;
};

// The starts of a dynamic_slice or of an update, by dimension. Empty for any other node.
std::span<const Value> starts_of(const Node& node);

// Whether a slice reads just the part of a tensor that an update_slice writes.
bool is_same_part(const Node& view, const Node& update);

}  // namespace tx
