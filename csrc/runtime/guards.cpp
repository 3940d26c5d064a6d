#include "runtime/guards.h"

#include <array>
#include <cstring>

#include "ir/error.h"

namespace tx::runtime {
namespace {

constexpr int kPoison = 0xff;

using Zone = std::array<uint32_t, kGuardBytes / sizeof(uint32_t)>;

// NaN in float32 and float64. Each buffer has its own, or a copy that overran both of its buffers would go unseen.
Zone zone_of(const GuardedBuffer& buffer) {
  Zone zone;
  zone.fill(0x7ff80000 | (static_cast<uint32_t>(buffer.id + 1) & 0x7ffff));
  return zone;
}

}  // namespace

void Guards::inspect(void* arena, const GuardedBuffer* buffers, int64_t count, int64_t moment) {
  is_guarded_.resize(count);
  const auto start_of = [&](const GuardedBuffer& buffer) { return static_cast<char*>(arena) + buffer.offset; };
  for (int64_t k = 0; k < count; ++k) {
    if (!is_guarded_[k]) continue;
    const GuardedBuffer& buffer = buffers[k];
    const Zone zone = zone_of(buffer);
    TX_ASSERT(std::memcmp(start_of(buffer) - kGuardBytes, zone.data(), kGuardBytes) == 0, "a write before b", buffer.id,
              " was found at moment ", moment);
    TX_ASSERT(std::memcmp(start_of(buffer) + buffer.bytes, zone.data(), kGuardBytes) == 0, "a write after b", buffer.id,
              " was found at moment ", moment);
    if (buffer.lower <= moment && moment < buffer.upper) continue;
    std::memset(start_of(buffer), kPoison, buffer.bytes);
    is_guarded_[k] = false;
  }
  for (int64_t k = 0; k < count; ++k) {
    const GuardedBuffer& buffer = buffers[k];
    if (is_guarded_[k] || moment + 1 < buffer.lower || moment + 1 >= buffer.upper) continue;
    const Zone zone = zone_of(buffer);
    std::memcpy(start_of(buffer) - kGuardBytes, zone.data(), kGuardBytes);
    std::memset(start_of(buffer), kPoison, buffer.bytes);
    std::memcpy(start_of(buffer) + buffer.bytes, zone.data(), kGuardBytes);
    is_guarded_[k] = true;
  }
}

}  // namespace tx::runtime
