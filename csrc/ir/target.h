#pragma once

namespace tx {

// What the compiler needs to know of the CPU.
struct Target {
  int vector_bytes = 16;
  int vector_registers = 16;
  bool has_fma = false;
  bool has_avx512 = false;
};

}  // namespace tx
