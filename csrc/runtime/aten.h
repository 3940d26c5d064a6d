// Calls into the torch that the process has loaded, through its stable C interface. Nothing is linked.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/direct_call.h"
#include "runtime/kernel_call.h"

namespace tx::runtime {

// Finds the functions in libtorch_cpu, which must be loaded already. Call it before the others.
// No run will use more than `max_threads`.
void connect_aten(const std::string& library_path, int max_threads);
void* aten_library();

void* aten_symbol(const char* name, bool is_required);
template <class Function>
void find_in_aten(Function& function, const char* name, bool is_required = true) {
  function = reinterpret_cast<Function>(aten_symbol(name, is_required));
}

// The release of torch, 2.11, whose conventions for a stack of arguments are followed here.
inline constexpr uint64_t kStackVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

int aten_thread_count();
// No later run on this thread shares a kernel among more. ATen's own results depend on its count, which stays.
void limit_threads(int count);

// See Services::multiply.
void aten_multiply(void* const* buffers, const int64_t* description);

void aten_call(const KernelCall& call);

// `buffers`: the operands, then the results. False if the op fails, or gives other types than it did when recorded.
bool try_direct_call(const DirectCall& call, std::span<void* const> buffers);

}  // namespace tx::runtime
