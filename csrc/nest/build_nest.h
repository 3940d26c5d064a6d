#pragma once

#include "nest/ranges.h"
#include "nest/schedule.h"
#include "nest/verifier.h"

namespace tx::nest {

struct BuiltNest {
  VerifiedNest nest;
  std::vector<DoubtfulRead> doubtful_reads;  // the nest may run only with sizes for which these are in range
};

// Writes the loops of a schedule. Each buffer is allocated where it is filled, with just the size that one step
// needs. Throws RuleError if the schedule cannot be followed.
BuiltNest build_nest(const Schedule& schedule);

inline void check_reads(const BuiltNest& built, const Bindings& sizes) {
  for (const DoubtfulRead& read : built.doubtful_reads) check_read(read, sizes);
}

}  // namespace tx::nest
