// Writes the instructions of one function into a builder. As it stands it copies; a subclass changes some.
#pragma once

#include "loop/builder.h"

namespace tx::loop {

class Copier {
 public:
  Copier(const Function& from, FunctionBuilder& builder)
      : from_(from), builder_(builder), copies_(from.instructions.size(), kNone) {}
  virtual ~Copier() = default;

  virtual void copy_block(const Block& block);
  // The whole function, with its signature.
  Function run();

 protected:
  virtual Reg copy(Reg reg);
  virtual Slot slot_for(Slot slot) { return slot; }
  virtual Reg copy_of(Reg reg) { return copies_[reg]; }
  // Of an access's copy, without the step from lane to lane.
  virtual Index address_of(const Instruction& access);

  // With its operands and slots replaced, and without its blocks.
  Instruction translated(const Instruction& instruction);

  const Function& from_;
  FunctionBuilder& builder_;
  std::vector<Reg> copies_;
};

}  // namespace tx::loop
