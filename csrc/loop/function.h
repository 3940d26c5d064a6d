// The loop IR: structured control flow over buffers, in SSA form, with explicit vectors.
//
// The graph and `tx.kernel` both lower to it. A program's entry and each of its kernels is one function.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/op_table.h"
#include "ir/type.h"
#include "loop/calls.h"

namespace tx::loop {

// The position of an instruction in its function, and the name of its result.
using Reg = int;
inline constexpr Reg kNone = -1;
using Block = std::vector<Reg>;

enum class Code : uint8_t {
  Constant,    // number: its bits
  ShardBegin,  // the part of the outermost loop that this call runs
  ShardEnd,
  Size,         // the value of `size`
  Argument,     // scalar `number` of those that its launch passes
  Lanes,        // the vector 0, 1, 2, ...
  Splat,        // a scalar in every lane
  Shift,        // the lanes from `number` on of two vectors laid end to end
  Apply,        // an elementwise op of the graph
  Across,       // combines a vector's lanes with `op`
  Load,         // operands: offset, and perhaps a mask
  Store,        // operands: offset, value, and perhaps a mask in place of `active`
  Variable,     // operand: its first value
  Read,         // operand: a variable
  Write,        // operands: a variable, a value
  For,          // operands: begin, end. The result is the counter.
  While,        // repeats its body, which has one LeaveUnless
  LeaveUnless,  // operand: a flag
  If,           // operand: a flag. number: 1 if it is rarely true
  // These may end the run.
  Require,   // operands: a flag that must hold, a detail to report. number: the handler
  Allocate,  // points `slot` at new memory on the heap, with 64 bytes to spare. operand: its elements
  Free,      // `slot`. What has not been freed when the run ends is freed then.
  Call,      // operands, for a launch whose size is not fixed: shards, cycles, then its arguments
};

// Between steps, each buffer of the ring takes over the memory of the next, so that no data moves. After the
// loop, the first `carries` have their contents in their own memory again. A further one is scratch.
struct Rotation {
  std::vector<Slot> ring;
  int carries = 0;
  Size bytes;
};

enum class Sharing : uint8_t {
  Never,
  IfFaster,
  Interleaved,  // the same, where the steps' work is uneven
  Always,       // each step is a thread's
};

// Both ends included. It may be wider than the truth, never narrower.
struct Range {
  int64_t lowest, highest;
};

// How a loop goes through its buffers, row by row.
struct Sweep {
  // At its own row r, it touches those of a buffer in r + rows. Each has `pitch` elements.
  struct Reach {
    Range rows;
    int64_t pitch;
  };

  int64_t first_row = 0, rows = 1, per_shards = 1;  // see runtime::Deferral
  std::map<Slot, Reach> reaches;                    // of the buffers that it goes through in this way
  Range written{};
};

// What is known of a For or a While, and how it is to run.
struct Loop {
  int64_t most_steps = 0;  // 0 if nothing bounds them
  int64_t usual_steps = 0;
  Sharing sharing = Sharing::Never;
  int lanes = 1, copies = 1;  // so many steps are to run at once, as `copies` vectors
  int skew = 0;               // inside such a loop: each lane stays so many steps behind the one before
  Op combiner = Op::Copy;     // how steps that run at once update a variable from outside the loop
  bool defers_launches = false;
  std::optional<Sweep> sweep;  // with a row for each step, and the entry's slots
  std::vector<Rotation> rotations;
  std::vector<Slot> carries;  // they hold their contents from step to step, even if nothing writes them first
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
  Slot slot = 0;
  int64_t stride = 0;
  int active = 1;

  Block body, otherwise;
  Size size;
  std::shared_ptr<const Loop> loop;
  std::shared_ptr<const Call> call;

  bool is_pure() const { return code <= Code::Across; }
  bool is_access() const { return code == Code::Load || code == Code::Store; }
  bool is_control() const { return loop || code == Code::If; }
  const Launch* launch() const { return call ? std::get_if<Launch>(call.get()) : nullptr; }
};

struct Function {
  std::vector<Instruction> instructions;
  Block body;

  int slots = 0;             // that its launch passes. Those of the entry are the program's buffers.
  std::vector<Type> locals;  // the further slots, which each call has for itself
  // Slots whose buffer serves only the call that has shard 0. Every other call has its own, of that buffer's type.
  std::map<Slot, BufferId> own_slots;
  int64_t shards = 1;              // above 1, threads may split [0, shards) among them
  int64_t cycles = 0;              // a rough estimate
  bool is_fully_unrolled = false;  // no loops, and short enough to be written into its caller
  bool is_outlined = false;        // it was part of the entry, and so may call the runtime
  std::optional<Sweep> sweep;

  const Instruction& at(Reg reg) const { return instructions[reg]; }
};

// Calls `visit` on the instructions of a block and of the blocks inside it, outer ones first.
template <class Visit>
void for_each_instruction(const Function& function, const Block& block, Visit&& visit) {
  for (const Reg reg : block) {
    visit(reg, function.at(reg));
    for_each_instruction(function, function.at(reg).body, visit);
    for_each_instruction(function, function.at(reg).otherwise, visit);
  }
}

// Whether it has an instruction that gives a size, or a local whose size is a formula.
bool uses_sizes(const Function& function);

// The slots that the instruction itself names, and those of them whose contents or memory it may change.
std::vector<Slot> slots_of(const Instruction& instruction);
std::vector<Slot> slots_written_by(const Instruction& instruction);

// The slots that only the loop's body names. No step reads what another has left in a temporary among them.
std::vector<Slot> slots_inside(const Function& function, const Instruction& loop);

}  // namespace tx::loop
