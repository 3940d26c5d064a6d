#include "packing/validator.h"

#include <algorithm>
#include <map>

#include "support/error.h"

namespace tx::packing {
namespace {

// At `time`, a request takes or frees the bytes [bottom, top).
struct Event {
  int64_t time;
  bool takes;
  int request;
  int64_t bottom, top;

  auto operator<=>(const Event&) const = default;
};

}  // namespace

std::optional<std::pair<int, int>> find_collision(const std::vector<Request>& requests,
                                                  const std::vector<int64_t>& offsets) {
  std::vector<Event> events;
  for (int k = 0; k < std::ssize(requests); ++k) {
    const auto hold = [&](int64_t from, int64_t until, int64_t bottom, int64_t top) {
      if (from >= until || bottom >= top) return;
      events.push_back({from, true, k, offsets[k] + bottom, offsets[k] + top});
      events.push_back({until, false, k, offsets[k] + bottom, offsets[k] + top});
    };
    int64_t time = requests[k].lower;
    for (const Gap& gap : requests[k].gaps) {
      hold(time, gap.lower, 0, requests[k].size);
      hold(gap.lower, gap.upper, gap.bottom, gap.top);
      time = gap.upper;
    }
    hold(time, requests[k].upper, 0, requests[k].size);
  }
  std::ranges::sort(events);

  std::map<int64_t, const Event*> held;  // by top
  for (const Event& event : events) {
    if (!event.takes) {
      held.erase(event.top);
      continue;
    }
    const auto above = held.upper_bound(event.bottom);
    if (above != held.end() && above->second->bottom < event.top) return {{above->second->request, event.request}};
    held.emplace_hint(above, event.top, &event);
  }
  return std::nullopt;
}

void validate(const std::vector<Request>& requests, const Packing& packing) {
  int64_t height = 0;
  for (size_t k = 0; k < requests.size(); ++k) {
    const int64_t offset = packing.offsets[k];
    const Request& request = requests[k];
    TX_ASSERT(offset >= 0 && offset <= packing.height - request.size, "buffer ", k, " lies outside its plan");
    TX_ASSERT(offset % request.alignment == 0, "buffer ", k, " is not aligned");
    TX_ASSERT(offset == request.pin.value_or(offset), "buffer ", k, " has left its pin");
    height = std::max(height, offset + request.size);
  }
  TX_ASSERT(height == packing.height && height >= packing.lower_bound, "a plan's height is wrong");
  const auto collision = find_collision(requests, packing.offsets);
  TX_ASSERT(!collision, "buffers ", collision->first, " and ", collision->second, " overlap");
}

}  // namespace tx::packing
