#pragma once

#include "codegen/llvm_writer.h"
#include "kernel/kernel.h"

namespace tx::codegen {

// Writes a kernel's instructions at the current point of `out`, given a pointer for each slot. An inlined
// kernel avoids masked accesses, which would keep its buffers out of registers. The shard is %begin, %end.
// A kernel that calls services needs what services.h asks for.
void emit_kernel(FunctionWriter& out, const kernel::Kernel& kernel, const std::vector<std::string>& slots,
                 bool is_inlined);

}  // namespace tx::codegen
