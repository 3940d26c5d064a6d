#include "runtime/guards.h"

#include <array>
#include <cstring>

#include "support/error.h"

namespace tx::runtime {
namespace {

constexpr int kPoison = 0xff;

using Zone = std::array<uint32_t, kGuardBytes / sizeof(uint32_t)>;

// NaN in float32 and float64.
Zone zone_of(int64_t id) {
  Zone zone;
  zone.fill(0x7ff80000 | (static_cast<uint32_t>(id + 1) & 0x7ffff));
  return zone;
}

}  // namespace

void lay_guards(void* start, int64_t bytes, int64_t id) {
  const Zone zone = zone_of(id);
  std::memcpy(static_cast<char*>(start) - kGuardBytes, zone.data(), kGuardBytes);
  std::memset(start, kPoison, bytes);
  std::memcpy(static_cast<char*>(start) + bytes, zone.data(), kGuardBytes);
}

const char* broken_guard(const void* start, int64_t bytes, int64_t id) {
  const Zone zone = zone_of(id);
  if (std::memcmp(static_cast<const char*>(start) - kGuardBytes, zone.data(), kGuardBytes) != 0) return "before";
  return std::memcmp(static_cast<const char*>(start) + bytes, zone.data(), kGuardBytes) != 0 ? "after" : nullptr;
}

void Guards::inspect(void* arena, const GuardedBuffer* buffers, int64_t count, int64_t moment) {
  is_guarded_.resize(count);
  const auto start_of = [&](const GuardedBuffer& buffer) { return static_cast<char*>(arena) + buffer.offset; };
  for (int64_t k = 0; k < count; ++k) {
    if (!is_guarded_[k]) continue;
    const GuardedBuffer& buffer = buffers[k];
    const char* const side = broken_guard(start_of(buffer), buffer.bytes, buffer.id);
    TX_ASSERT(!side, "a write ", side, " b", buffer.id, " was found at moment ", moment);
    if (buffer.lower <= moment && moment < buffer.upper) continue;
    std::memset(start_of(buffer), kPoison, buffer.bytes);
    is_guarded_[k] = false;
  }
  for (int64_t k = 0; k < count; ++k) {
    const GuardedBuffer& buffer = buffers[k];
    if (is_guarded_[k] || moment + 1 < buffer.lower || moment + 1 >= buffer.upper) continue;
    lay_guards(start_of(buffer), buffer.bytes, buffer.id);
    is_guarded_[k] = true;
  }
}

}  // namespace tx::runtime
