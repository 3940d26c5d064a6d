#pragma once

#include <stdexcept>

#include "loop/program.h"
#include "packing/offsets.h"

namespace tx::storage {

// What is live in local memory at once does not fit. The text lists the largest buffers.
struct CapacityError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One buffer's share of a core's local memory, or of the scratch after it.
struct LocalBuffer {
  loop::BufferId id;
  packing::Request request;
};

// Gives each stream's storage its offset in a thread's memory, and holds it and the shards of the tensors in l1 to
// `capacity`. Throws CapacityError.
void plan_local(loop::Program& program, const std::vector<LocalBuffer>& locals, int64_t capacity);

}  // namespace tx::storage
