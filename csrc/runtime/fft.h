// Fourier transforms by the MKL that torch has loaded, with each plan made once. Without MKL they are ATen's.
#pragma once

#include "runtime/kernel_call.h"
#include "runtime/thread_pool.h"

namespace tx::runtime {

// See kFft.
void run_fft(const KernelCall& call, Team& team, int threads);

// For tests of the path that other machines take.
void allow_planned_fft(bool is_allowed);

}  // namespace tx::runtime
