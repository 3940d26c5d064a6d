// A call of a library's kernel, as loop::describe_aten_call wrote it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/aten_arguments.h"

namespace tx::runtime {

struct KernelArgument {
  AtenArgument::Kind kind;
  std::span<const int64_t> numbers;  // of a tensor: its shape
  DType dtype = DType::Bool;
  void* memory = nullptr;
};

struct KernelCall {
  std::string name;
  void* result;
  DType dtype;
  int64_t elements;
  int64_t result_count;
  std::span<const int64_t> kept;  // the results that are laid end to end
  std::vector<KernelArgument> arguments;
};

// `buffers`: the result, then the operands, all dense.
KernelCall read_kernel_call(void* const* buffers, const int64_t* description);

}  // namespace tx::runtime
