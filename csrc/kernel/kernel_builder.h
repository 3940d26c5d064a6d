// Writes a kernel. A pure instruction is made once and lands in the outermost loop that has its operands,
// so the result needs no clean-up passes.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "kernel/index.h"

namespace tx::kernel {

// Both ends included. It may be wider than the truth, never narrower.
struct Range {
  int64_t lowest, highest;
};

class KernelBuilder {
 public:
  KernelBuilder() : open_(1) {}

  Reg constant(Bits bits, DType dtype = DType::Int64);
  Reg shard_begin() { return pure({Code::ShardBegin}); }
  Reg shard_end() { return pure({Code::ShardEnd}); }
  Reg splat(Reg scalar, int lanes);
  // Scalar operands are widened to the lanes of the others.
  Reg apply(Op op, std::vector<Reg> operands, DType result);
  Reg apply(Op op, Reg left, Reg right) { return apply(op, {left, right}, at(left).dtype); }
  Reg across(Op combiner, Reg vector);

  Reg value_of(const Index& index, int lanes);
  std::optional<Range> range_of(const Index& index, int active_lanes) const;
  Index clamped(Reg index, int64_t highest);

  // `fresh` is for memory that the kernel may have written already.
  Reg load(int slot, DType dtype, const Index& address, Lanes lanes, Reg mask = kNone, bool fresh = false);
  void store(int slot, const Index& address, Lanes lanes, Reg value);

  // An instruction that stays where it is written.
  Reg ordered(Instruction instruction);
  Reg variable(Reg first);
  Reg read(Reg variable);
  void write(Reg variable, Reg value);
  // The counter runs over [begin, end), which lies within [0, limit).
  void loop(Reg begin, Reg end, int64_t limit, const std::function<void(Reg)>& body) {
    loop(begin, end, Range{0, limit - 1}, body);
  }
  void loop(Reg begin, Reg end, Range range, const std::function<void(Reg)>& body);

  const Instruction& at(Reg reg) const { return kernel_.instructions[reg]; }
  int level_of(Reg reg) const { return levels_[reg]; }
  Reg size() const { return static_cast<Reg>(kernel_.instructions.size()); }
  Kernel finish();

 private:
  struct Block {
    std::vector<Reg> body;
    std::unordered_map<std::string, Reg> known;
  };

  Reg pure(Instruction instruction);
  Reg define(Instruction instruction, int level);
  Instruction access(Code code, int slot, DType dtype, Index address, Lanes lanes);

  Kernel kernel_;
  std::vector<int> levels_;
  std::unordered_map<Reg, Range> ranges_;
  std::vector<Block> open_;
};

}  // namespace tx::kernel
