#pragma once

#include "ir/graph.h"
#include "runtime/run.h"

namespace tx::runtime {

// Machine code, with the scalars of one recording as its arguments. Any number of threads may run it.
class Invocation {
 public:
  // `parameters` are data leaves in id order. Those without a payload carry their own value.
  // `measure` replaces `arena_bytes` if it is not null.
  Invocation(Entry entry, int64_t arena_bytes, ArenaBytes measure, const Values& parameters, bool checks_memory);

  // `addresses`: of the parameters that have a payload, then of the outputs.
  void run(const std::vector<uintptr_t>& addresses, const Ints& symbols, Host& host) const;

 private:
  Entry entry_;
  int64_t arena_bytes_;
  ArenaBytes measure_;
  bool checks_memory_;
  std::vector<std::optional<Size>> scalars_;  // by parameter, as memory holds them
};

}  // namespace tx::runtime
