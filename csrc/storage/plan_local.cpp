#include "storage/plan_local.h"

#include <algorithm>

#include "packing/problem.h"
#include "storage/plan_storage.h"
#include "support/error.h"

namespace tx::storage {
namespace {

constexpr size_t kListedBuffers = 5;

[[noreturn]] void refuse(const loop::Program& program, const std::vector<LocalBuffer>& locals, int64_t needed,
                         int64_t capacity) {
  std::vector<LocalBuffer> peak;
  int64_t most = 0;
  for (const LocalBuffer& newest : locals) {
    std::vector<LocalBuffer> live;
    int64_t bytes = 0;
    for (const LocalBuffer& local : locals) {
      if (local.request.lower > newest.request.lower || local.request.upper <= newest.request.lower) continue;
      live.push_back(local);
      bytes += local.request.size;
    }
    if (bytes > most) std::tie(peak, most) = std::pair(std::move(live), bytes);
  }
  std::ranges::stable_sort(peak, std::greater<>(), [](const LocalBuffer& local) { return local.request.size; });
  std::string text = str("The program needs ", needed, " bytes of l1 on each core, but the capacity is ", capacity,
                         "\nThe largest buffers that are live at the peak:");
  for (size_t k = 0; k < std::min(peak.size(), kListedBuffers); ++k) {
    text += str("\n  ", peak[k].request.size, " bytes: ", program.buffers[peak[k].id].label);
  }
  if (peak.size() > kListedBuffers) text += str("\n  and ", peak.size() - kListedBuffers, " more");
  throw CapacityError(text);
}

packing::Packing pack_aligned(const std::vector<LocalBuffer>& locals, int64_t alignment) {
  std::vector<packing::Request> requests;
  for (const LocalBuffer& local : locals) requests.emplace_back(local.request).alignment = alignment;
  return pack_temporaries(requests);
}

}  // namespace

void plan_local(loop::Program& program, const std::vector<LocalBuffer>& locals, int64_t capacity) {
  std::vector<LocalBuffer> counted, spilled;
  for (const LocalBuffer& local : locals) (program.buffers[local.id].is_in_l1 ? counted : spilled).push_back(local);
  int64_t base = 0;
  for (const std::vector<LocalBuffer>* group : {&counted, &spilled}) {
    if (group->empty()) continue;
    packing::Packing packing = pack_aligned(*group, kArenaAlignment);
    if (group == &counted && packing.height > capacity) {
      // Alignment to cache lines is only for speed, so it must not be what is refused.
      int64_t alignment = 1;
      for (const LocalBuffer& local : counted) {
        alignment = std::max<int64_t>(alignment, size_of(program.buffers[local.id].type.dtype));
      }
      packing = pack_aligned(counted, alignment);
      if (packing.height > capacity) refuse(program, counted, packing.height, capacity);
    }
    for (size_t k = 0; k < group->size(); ++k) {
      loop::Buffer& buffer = program.buffers[(*group)[k].id];
      if (buffer.space == loop::Space::Local) buffer.offset = base + packing.offsets[k];
    }
    base += packing::align_up(packing.height, kArenaAlignment);
  }
}

}  // namespace tx::storage
