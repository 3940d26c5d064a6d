// Checks offsets against the requests themselves. It shares no code with the methods that find them.
#pragma once

#include "packing/offsets.h"

namespace tx::packing {

// Two requests that hold the same byte at the same time, if there are any. No offset plus size may overflow.
std::optional<std::pair<int, int>> find_collision(const std::vector<Request>& requests,
                                                  const std::vector<int64_t>& offsets);

// Throws InternalError unless the plan keeps every pin and alignment, has the height it says, and has no collision.
void validate(const std::vector<Request>& requests, const Packing& packing);

}  // namespace tx::packing
