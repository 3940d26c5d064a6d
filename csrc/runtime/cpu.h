// What threads need of the processor and of the operating system.
#pragma once

#include <cstdint>
#include <functional>

namespace tx::runtime {

// The calling thread's rounding and flush-to-zero settings.
uint32_t float_control();
void set_float_control(uint32_t control);

// Tells the processor that the thread is spinning.
void spin_hint();

// Starts a detached thread that gets no signals, which are for the interpreter's. Throws std::system_error.
void start_thread(std::function<void()> work);

// Lets the calling thread run on every core that OpenMP may use. Under OMP_PROC_BIND, OpenMP binds the main thread to
// one core, and a new thread would inherit that. `library` is the handle of a library that links OpenMP.
void unbind_from_openmp_place(void* library);

}  // namespace tx::runtime
