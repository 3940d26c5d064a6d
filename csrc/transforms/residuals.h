// Chooses what a forward pass saves for its backward pass. The rest of what that reads is computed again.
//
// A backward region is recorded on top of the forward one, and so holds the forward nodes that it reads: those whose
// stamps are at most `forward_end`.
#pragma once

#include "ir/graph.h"

namespace tx::gradient {

// For one step of a loop: the carries, but only the row of one of which a row is read, and the results of calls.
Values residuals_of_step(const Region& backward, uint64_t forward_end);

// For a whole program: every forward value that is more than a view. `also_forward` are results of later nodes that
// count as forward. The leaves that the backward pass reads are listed too.
Values residuals_of_program(const Region& backward, uint64_t forward_end, const Values& also_forward);

// The arguments of its loop that the region reads.
Values arguments_read(const Region& region);

}  // namespace tx::gradient
