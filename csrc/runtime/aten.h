// Calls into the torch that the process has loaded, through its stable C interface. Nothing is linked.
#pragma once

#include <cstdint>
#include <string>

namespace tx::runtime {

// Finds the functions in libtorch_cpu, which must be loaded already. Call it before the others.
// No run will use more than `max_threads`.
void connect_aten(const std::string& library_path, int max_threads);
void* aten_library();

int aten_thread_count();

// See Services::multiply.
void aten_multiply(void* const* buffers, const int64_t* description);

// See Services::call_aten.
void aten_call(void* const* buffers, const int64_t* description);

}  // namespace tx::runtime
