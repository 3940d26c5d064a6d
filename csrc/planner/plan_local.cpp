#include "planner/plan_local.h"

#include <algorithm>

#include "ir/error.h"
#include "planner/plan_storage.h"
#include "planner/problem.h"

namespace tx::planner {
namespace {

constexpr size_t kListedBuffers = 5;

[[noreturn]] void refuse(const kernel::Program& program, const std::vector<Tenant>& tenants, int64_t needed,
                         int64_t capacity) {
  std::vector<Tenant> peak;
  int64_t most = 0;
  for (const Tenant& newest : tenants) {
    std::vector<Tenant> live;
    int64_t bytes = 0;
    for (const Tenant& tenant : tenants) {
      if (tenant.request.lower > newest.request.lower || tenant.request.upper <= newest.request.lower) continue;
      live.push_back(tenant);
      bytes += tenant.request.size;
    }
    if (bytes > most) std::tie(peak, most) = std::pair(std::move(live), bytes);
  }
  std::ranges::stable_sort(peak, std::greater<>(), [](const Tenant& tenant) { return tenant.request.size; });
  std::string text = str("The program needs ", needed, " bytes of l1 on each core, but the capacity is ", capacity,
                         "\nThe largest buffers that are live at the peak:");
  for (size_t k = 0; k < std::min(peak.size(), kListedBuffers); ++k) {
    text += str("\n  ", peak[k].request.size, " bytes: ", program.buffers[peak[k].id].label);
  }
  if (peak.size() > kListedBuffers) text += str("\n  and ", peak.size() - kListedBuffers, " more");
  throw CapacityError(text);
}

Packing pack_aligned(const std::vector<Tenant>& tenants, int64_t alignment) {
  std::vector<Request> requests;
  for (const Tenant& tenant : tenants) requests.emplace_back(tenant.request).alignment = alignment;
  return pack_temporaries(requests);
}

}  // namespace

void plan_local(kernel::Program& program, const std::vector<Tenant>& tenants, int64_t capacity) {
  std::vector<Tenant> counted, spilled;
  for (const Tenant& tenant : tenants) (program.buffers[tenant.id].is_in_l1 ? counted : spilled).push_back(tenant);
  int64_t base = 0;
  for (const std::vector<Tenant>* group : {&counted, &spilled}) {
    if (group->empty()) continue;
    Packing packing = pack_aligned(*group, kArenaAlignment);
    if (group == &counted && packing.height > capacity) {
      // Alignment to cache lines is only for speed, so it must not be what is refused.
      int64_t alignment = 1;
      for (const Tenant& tenant : counted) {
        alignment = std::max<int64_t>(alignment, size_of(program.buffers[tenant.id].type.dtype));
      }
      packing = pack_aligned(counted, alignment);
      if (packing.height > capacity) refuse(program, counted, packing.height, capacity);
    }
    for (size_t k = 0; k < group->size(); ++k) {
      kernel::Buffer& buffer = program.buffers[(*group)[k].id];
      if (buffer.space == kernel::Space::Local) buffer.offset = base + packing.offsets[k];
    }
    base += align_up(packing.height, kArenaAlignment);
  }
}

}  // namespace tx::planner
