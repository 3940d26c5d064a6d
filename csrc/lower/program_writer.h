// Collects a program's buffers and kernels, and writes its entry.
#pragma once

#include "loop/builder.h"
#include "lower/write_nest.h"

namespace tx::loop {

class ProgramWriter {
 public:
  explicit ProgramWriter(const Target& target) : target_(target) {}

  BufferId caller_buffer(const Type& type, int64_t position);
  // A small value gets registers where that saves time: in and around loops, and if it is a scalar.
  BufferId temporary(const Type& type, bool is_in_loop);
  // Memory for as many elements of `type` as `limits` leave, until the innermost `scoped` ends.
  BufferId allocate(const Type& type, const Limits& limits, const ValueMap<Place>& places);
  // Memory of each thread's own, of which a kernel uses `used_bytes`. In l1, all of `type` counts.
  BufferId local(const Type& type, int64_t used_bytes, std::string label);
  // Notes that the buffer holds a tensor in l1, if `bytes` is not 0.
  void count_as_local(BufferId id, int64_t bytes, std::string label);
  const Buffer& buffer(BufferId id) const { return program_.buffers[id]; }

  void launch(const Nest& nest, const ValueMap<Place>& places, bool is_in_loop);
  // A launch for the runtime to make.
  Launch prepare(const Nest& nest, const ValueMap<Place>& places);
  void append(Call call, std::vector<Reg> operands = {});
  Reg load(const Value& scalar, const ValueMap<Place>& places);
  // Frees what `write` allocates.
  void scoped(const std::function<void()>& write);
  Program finish();

  FunctionBuilder entry;
  // Set in a loop whose steps are to become lanes. Kernels are then scalar code in the entry.
  bool is_in_lanes = false;

 private:
  int add(Function kernel);
  Reg cycles_of(const Nest& nest, const Function& kernel, const ValueMap<Place>& places);

  const Target target_;
  Program program_;
  std::vector<BufferId> allocated_;
  std::unordered_map<std::string, int> kernel_ids_;
  int64_t register_bytes_ = 0;
  int64_t inlined_instructions_ = 0;
};

}  // namespace tx::loop
