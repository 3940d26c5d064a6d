#pragma once

#include "runtime/kernel_call.h"
#include "runtime/thread_pool.h"

namespace tx::runtime {

// See kSparseProduct. Each row is summed by one thread, in an order that is fixed.
void run_sparse_product(const KernelCall& call, Team& team, int threads);

}  // namespace tx::runtime
