// The kernel IR: one loop nest over buffers, in SSA form, with explicit vectors.
#pragma once

#include <string>
#include <vector>

#include "ir/op_table.h"
#include "ir/type.h"

namespace tx::kernel {

// The position of an instruction in its kernel, and the name of its result.
using Reg = int;
inline constexpr Reg kNone = -1;

enum class Code : uint8_t {
  Constant,    // number: its bits
  ShardBegin,  // the part of the outermost loop that this call runs
  ShardEnd,
  Lanes,     // the vector 0, 1, 2, ...
  Splat,     // a scalar in every lane
  Apply,     // an elementwise op of the graph
  Across,    // combines a vector's lanes with `op`
  Load,      // operands: offset, and perhaps a mask
  Store,     // operands: offset, value, and perhaps a mask in place of `active`
  Variable,  // operand: its first value
  Read,      // operand: a variable
  Write,     // operands: a variable, a value
  For,       // operands: begin, end. The result is the counter.
  // These call the runtime, and may end the run.
  Require,   // operands: a flag that must hold, a detail to report. number: the handler
  Allocate,  // points `slot` at new memory on the heap. operand: its elements
  Free,      // `slot`
  Poll,      // now and then, looks whether the run should end. operand: an int64 variable to count in, first 0
};

struct Instruction {
  Code code;
  DType dtype = DType::Int64;
  int lanes = 1;
  std::vector<Reg> operands;
  Op op = Op::Copy;
  int64_t number = 0;

  // Lane k of an access is element `offset + number + k * stride` of the buffer in `slot`. The offset may
  // itself be a vector. Lanes from `active` on touch no memory.
  int slot = 0;
  int64_t stride = 0;
  int active = 1;

  std::vector<Reg> body;  // of a For
};

struct Kernel {
  std::vector<Instruction> instructions;
  std::vector<Reg> body;
  int slots = 0;
  int64_t shards = 1;       // above 1, threads may split [0, shards) among them
  int shards_slot = kNone;  // if set, the number of shards is the first int64 of that slot's buffer
  bool calls_services = false;
  int64_t cycles = 0;              // a rough estimate
  bool is_fully_unrolled = false;  // no loops, and short enough to be written into its caller
};

}  // namespace tx::kernel
