// Writes the body of a loop for a packet of its steps, one in each lane.
#pragma once

#include <map>
#include <set>

#include "loop/builder.h"

namespace tx::loop {

// The instructions in the loop whose results may differ between lanes, and the loops and branches whose paths may.
// `own` are the buffers of which each lane has its own.
std::set<Reg> find_varying(const Function& function, Reg loop, const std::set<Slot>& own);

struct PacketShape {
  int lanes, copies;
  int64_t interleaving;  // of the lanes' own buffers: element k of lane j is at k * interleaving + j
};

class PacketWriter {
 public:
  using Parts = std::vector<Reg>;  // a vector for each copy

  // `outer` has the new names of what lies outside the loop.
  PacketWriter(const Function& from, FunctionBuilder& builder, const std::vector<Reg>& outer,
               const std::set<Reg>& varying, const std::set<Slot>& own, PacketShape shape)
      : from_(from), builder_(builder), outer_(outer), varying_(varying), own_(own), shape_(shape) {}

  // Gives a variable from outside the loop a value in each lane.
  void widen(Reg variable, Parts parts) { values_[variable] = {.parts = std::move(parts)}; }
  // Lane 0 takes the step `first`. If `end` is given, the lanes from there on do nothing.
  void write(Reg loop, Reg first, Reg end = kNone);

 private:
  // Either `parts`, or `first + stride * lane`.
  struct Wide {
    Reg first = kNone;
    int64_t stride = 0;
    Parts parts;
    // If set, it has both forms, and they differ only where this is true: an index that may count from the end.
    Reg wraps = kNone;

    bool is_uniform() const { return parts.empty() && stride == 0; }
  };

  Wide value_of(Reg reg) const;
  Parts parts_of(const Wide& value);
  Wide apply(Op op, const std::vector<Wide>& operands, DType result);
  void keep_unwrapped(Op op, const std::vector<Wide>& operands, Wide& result);
  Wide less(const Wide& left, const Wide& right) { return apply(Op::Lt, {left, right}, DType::Bool); }
  Wide integer(int64_t number) { return {builder_.constant(number)}; }
  // Of the active lanes.
  Reg combine(Op combiner, const Wide& value, DType dtype);
  Parts narrowed(const Wide& flag);

  void write(const Block& block);
  // With these lanes active, unless none is.
  void write_masked(const Block& block, Parts mask);
  Wide write(Reg reg, const Instruction& instruction);
  Wide access(const Instruction& instruction);
  Wide access(const Instruction& instruction, const Wide& offset);
  void assign(Reg variable, const Wide& value);
  void require(const Instruction& instruction);
  void write_for(Reg reg, const Instruction& loop);
  void write_while(Reg reg, const Instruction& loop);
  void write_if(const Instruction& branch);
  Loop inner(const Instruction& loop) const;

  const Function& from_;
  FunctionBuilder& builder_;
  const std::vector<Reg>& outer_;
  const std::set<Reg>& varying_;
  const std::set<Slot>& own_;
  const PacketShape shape_;
  std::map<Reg, Wide> values_;
  std::map<Reg, Parts> declared_under_;  // the mask of each variable's block
  Parts mask_;                           // empty while all lanes are active. At least one always is.
  std::vector<Parts> running_;           // for each While around, variables that hold the lanes which have not left
};

}  // namespace tx::loop
