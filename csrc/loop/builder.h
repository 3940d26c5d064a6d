// Writes a function. A pure instruction is folded, is made once, and lands in the outermost loop that has its operands.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "loop/index.h"

namespace tx::loop {

class FunctionBuilder {
 public:
  FunctionBuilder() : open_(1) {}

  Reg constant(Bits bits, DType dtype = DType::Int64);
  Reg integer(const Size& size);
  Reg shard_begin() { return pure({Code::ShardBegin}); }
  Reg shard_end() { return pure({Code::ShardEnd}); }
  Reg splat(Reg scalar, int lanes);
  // Scalar operands are widened to the lanes of the others.
  Reg apply(Op op, std::vector<Reg> operands, DType result);
  Reg apply(Op op, Reg left, Reg right) { return apply(op, {left, right}, at(left).dtype); }
  Reg less(Reg left, Reg right) { return apply(Op::Lt, {left, right}, DType::Bool); }
  Reg select(Reg mask, Reg on_true, Reg on_false) {
    return apply(Op::Select, {mask, on_true, on_false}, at(on_true).dtype);
  }
  Reg across(Op combiner, Reg vector);
  // Of an int64 that is not negative.
  Reg divided(Reg count, int64_t divisor) { return apply(Op::Div, count, constant(divisor)); }
  Reg divided_up(Reg count, int64_t divisor) { return divided(apply(Op::Add, count, constant(divisor - 1)), divisor); }
  Reg pure(Instruction instruction);

  Reg value_of(const Index& index, int lanes = 1);
  // An int64 with its sums and scalings taken apart.
  Index index_of(Reg reg) const { return loop::index_of(function_, reg); }
  std::optional<SizeRange> range_of(const Index& index, int active_lanes) const;
  // An int64 as an index in [0, highest]. With `is_known`, it is there already.
  Index clamped(Reg index, const Size& highest, bool is_known = false);

  // A load of memory that the function has not written is pure. A `fresh` one stays where it is, and is made again
  // only after a write.
  Reg load(Slot slot, DType dtype, const Index& address, Lanes lanes, Reg mask = kNone, bool fresh = false);
  void store(Slot slot, const Index& address, Lanes lanes, Reg value);

  // An instruction that stays where it is written: in the innermost open block, or at the end of the one at `level`.
  Reg ordered(Instruction instruction, std::optional<int> level = std::nullopt);
  Reg variable(Reg first);
  Reg read(Reg variable);
  void write(Reg variable, Reg value);

  // Opens the block of a For, a While or an If. Its `loop` can still be set when it is closed.
  Reg open(Instruction control);
  void open_otherwise();
  void close(std::shared_ptr<const Loop> loop = nullptr);

  // The counter runs over [begin, end), which lies within [0, limit).
  using Body = std::function<void(Reg)>;
  void loop(Reg begin, Reg end, const Size& limit, const Body& body) {
    loop(begin, end, SizeRange{0, limit - 1}, body);
  }
  void loop(Reg begin, Reg end, SizeRange range, const Body& body);
  void loop(Reg begin, Reg end, Loop loop, const Body& body);
  void branch(Reg flag, const std::function<void()>& on_true, const std::function<void()>& on_false = [] {});

  const Instruction& at(Reg reg) const { return function_.at(reg); }
  std::optional<Bits> known(Reg reg) const;
  int level() const { return static_cast<int>(open_.size()) - 1; }
  int level_of(Reg reg) const { return levels_[reg]; }
  Reg size() const { return static_cast<Reg>(function_.instructions.size()); }
  Function finish();

 private:
  struct OpenBlock {
    Reg owner = kNone;
    bool is_otherwise = false;
    Block body;
    std::unordered_map<std::string, Reg> known;
    // The fresh loads that still hold, by slot.
    std::unordered_map<Slot, std::unordered_map<std::string, Reg>> loaded;
  };

  bool is_branch(int level) const { return level > 0 && at(open_[level].owner).code == Code::If; }
  int level_for(const Instruction& instruction, int needed) const;
  Reg fold(Op op, const std::vector<Reg>& operands, DType result);
  Reg define(Instruction instruction, int level);
  Instruction access(Code code, Slot slot, DType dtype, Index address, Lanes lanes);

  Function function_;
  std::vector<int> levels_;
  std::unordered_map<Reg, SizeRange> ranges_;
  std::vector<OpenBlock> open_;
};

}  // namespace tx::loop
