// All that is written for one kind of processor.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace tx {

#if defined(__x86_64__)
// The calling thread's rounding and flush-to-zero settings, without the flags of past exceptions.
inline uint32_t float_control() { return _mm_getcsr() & ~0x3fu; }
inline void set_float_control(uint32_t control) { _mm_setcsr(control); }
// Tells the processor that the thread is spinning.
inline void spin_hint() { _mm_pause(); }

// Copies a cache line without reading the destination first. `finish_uncached_writes` must follow the last.
inline void write_line_uncached(const char* from, char* to) {
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k)
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + k, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + k));
}
inline void finish_uncached_writes() { _mm_sfence(); }

// See Target::saturates.
inline constexpr bool kHostSaturates = false;

#elif defined(__aarch64__)
inline uint32_t float_control() {
  uint64_t control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  return static_cast<uint32_t>(control);
}
inline void set_float_control(uint32_t control) { asm volatile("msr fpcr, %0" : : "r"(uint64_t{control})); }
// `yield` does nothing on a core without hardware threads. This waits some tens of cycles.
inline void spin_hint() { asm volatile("isb"); }

// These cores stop reading lines by themselves when they see whole ones written in a row.
inline void write_line_uncached(const char* from, char* to) { std::memcpy(to, from, 64); }
inline void finish_uncached_writes() {}

inline constexpr bool kHostSaturates = true;

#else
#error "torch_ext runs on x86-64 and AArch64"
#endif

}  // namespace tx
