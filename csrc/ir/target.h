#pragma once

#include <cstdint>

namespace tx {

// What the compiler needs to know of the CPU.
struct Target {
  int vector_bytes = 16;
  int vector_registers = 16;
  bool has_fma = false;
  bool has_avx512 = false;
  int64_t local_bytes = 512 << 10;  // the capacity of each thread's local memory
  bool checks_memory = false;       // see runtime/guards.h
  bool is_exact = false;            // no multiply-add is fused, math functions aside
};

}  // namespace tx
