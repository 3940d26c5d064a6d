#pragma once

#include <cstdint>
#include <string>

namespace tx {

// What the compiler needs to know of the CPU.
struct Target {
  int vector_bytes = 16;
  int vector_registers = 16;
  bool has_fma = false;
  bool has_avx512 = false;
  bool saturates = false;  // a float that no integer holds becomes the nearest, and NaN 0. On x86 both give the lowest
  int64_t local_bytes = 512 << 10;  // the capacity of each thread's local memory
  bool checks_memory = false;       // see runtime/guards.h
  bool is_exact = false;            // no multiply-add is fused, math functions aside
  bool is_standalone = false;       // no ATen, no Python, and no memory but the arena
  std::string attributes;           // for LLVM, on each function that may use the vectors
};

}  // namespace tx
