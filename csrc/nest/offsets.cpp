#include "nest/offsets.h"

#include <algorithm>

#include "nest/lifetimes.h"
#include "packing/offsets.h"
#include "storage/plan_storage.h"

namespace tx::nest {
namespace {

constexpr int64_t kSearchSteps = 200000;  // few, as every new size pays for them
constexpr size_t kListedBuffers = 5;
constexpr int64_t kMaxBytes = int64_t{1} << 56;  // of all buffers together, so that no offset overflows

enum Part { kShared, kPerThread, kLocal };

struct LocalBuffer {
  const Lifetime* lifetime;
  Part part;
  int64_t bytes;
};

Ints aligned_offsets(const std::vector<LocalBuffer>& locals) {
  std::vector<packing::Request> requests;
  for (const LocalBuffer& local : locals) {
    requests.push_back({local.lifetime->lower, local.lifetime->upper, local.bytes, storage::kArenaAlignment});
  }
  return packing::pack(requests, {.steps = kSearchSteps}).offsets;
}

// Those that are live when the most bytes are, largest first.
std::vector<LocalBuffer> live_at_peak(const std::vector<LocalBuffer>& locals) {
  std::vector<LocalBuffer> peak;
  int64_t most_bytes = -1;
  for (const LocalBuffer& newest : locals) {
    std::vector<LocalBuffer> live;
    int64_t bytes = 0;
    for (const LocalBuffer& local : locals) {
      if (local.lifetime->lower > newest.lifetime->lower || local.lifetime->upper <= newest.lifetime->lower) continue;
      live.push_back(local);
      bytes = checked_sum(bytes, local.bytes);
    }
    if (bytes > most_bytes) std::tie(peak, most_bytes) = std::pair(live, bytes);
  }
  std::ranges::stable_sort(peak, std::greater<>(), &LocalBuffer::bytes);
  return peak;
}

[[noreturn]] void refuse(Memory memory, int64_t needed, int64_t capacity, const std::vector<LocalBuffer>& locals,
                         const PlacedNest& placed, const Bindings& sizes) {
  std::string text = str("The nest needs ", needed, " bytes of ", name_of(memory), ", which has ", capacity);
  if (!sizes.empty()) {
    text += ", at " + join(sizes, [](const auto& size) { return text_of(size.first) + " = " + text_of(size.second); });
  }
  text += "\nThe largest buffers that are live at the peak:\n";
  const std::vector<LocalBuffer> live = live_at_peak(locals);
  for (size_t k = 0; k < std::min(live.size(), kListedBuffers); ++k) {
    const auto name = [&](size_t buffer) { return placed.buffers[buffer].tensor->name; };
    text += str("  ", join(live[k].lifetime->buffers, name), ": ", live[k].bytes, " bytes",
                live[k].part == kPerThread ? " over all threads\n" : "\n");
  }
  if (live.size() > kListedBuffers) text += str("  and ", live.size() - kListedBuffers, " more\n");
  throw RuleError(text + "Compute or cache them at a loop further in" +
                  (memory == Memory::Local ? ", put some in dram, or raise l1_bytes." : "."));
}

}  // namespace

NestLayout lay_out(const PlacedNest& placed, const Bindings& sizes, const Machine& machine) {
  NestLayout layout{std::vector<BufferLayout>(placed.buffers.size())};
  const std::vector<Lifetime> lifetimes = find_lifetimes(placed);
  std::vector<LocalBuffer> locals[3];
  int64_t all_bytes = 0, threads = 1;
  for (const Lifetime& lifetime : lifetimes) {
    const PlacedBuffer& first = placed.buffers[lifetime.buffers[0]];
    const int64_t elements = reserved_elements(first, sizes);
    for (const size_t buffer : lifetime.buffers) layout.buffers[buffer].elements = elements;
    const int64_t bytes = checked_product(elements, size_of(first.tensor->dtype));
    all_bytes = checked_sum(all_bytes, bytes);
    if (all_bytes > kMaxBytes)
      throw RuleError(str(first.tensor->name, " needs ", bytes, " bytes, which no memory has"));
    if (first.is_per_thread) threads = machine.threads;
    const Part part = first.memory == Memory::Local ? kLocal : first.is_per_thread ? kPerThread : kShared;
    if (bytes > 0) locals[part].push_back({&lifetime, part, bytes});
  }

  int64_t heights[3] = {}, start = 0;
  for (const Part part : {kShared, kPerThread, kLocal}) {
    const Ints offsets = aligned_offsets(locals[part]);
    for (size_t k = 0; k < offsets.size(); ++k) {
      heights[part] = std::max(heights[part], offsets[k] + locals[part][k].bytes);
      for (const size_t buffer : locals[part][k].lifetime->buffers) {
        layout.buffers[buffer].offset = offsets[k];
        layout.buffers[buffer].arena_offset = start + offsets[k];
      }
    }
    start += round_up(heights[part], storage::kArenaAlignment);
  }
  const int64_t shared_bytes = round_up(heights[kShared], storage::kArenaAlignment);
  layout.thread_stride = start - shared_bytes;
  layout.arena_bytes = checked_sum(shared_bytes, checked_product(threads, layout.thread_stride));
  layout.ordinary_bytes = heights[kShared] + threads * heights[kPerThread];
  layout.local_bytes = heights[kLocal];

  if (layout.local_bytes > machine.local_bytes) {
    refuse(Memory::Local, layout.local_bytes, machine.local_bytes, locals[kLocal], placed, sizes);
  }
  if (layout.ordinary_bytes > machine.ordinary_bytes) {
    for (const LocalBuffer& own : locals[kPerThread])
      locals[kShared].push_back({own.lifetime, own.part, own.bytes * threads});
    refuse(Memory::Ordinary, layout.ordinary_bytes, machine.ordinary_bytes, locals[kShared], placed, sizes);
  }
  return layout;
}

}  // namespace tx::nest
