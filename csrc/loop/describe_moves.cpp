#include "loop/describe_moves.h"

#include <algorithm>

#include "layout/description.h"
#include "runtime/moves.h"

namespace tx::loop {

Ints describe(const Tile& tile) {
  layout::DescriptionWriter out;
  out.add(tile.type);
  out.add(tile.plain.strides);
  out.add(tile.plain.offset * size_of(tile.type.dtype));
  return out.numbers;
}

Ints describe(const StreamedLaunch& launch, const Program& program) {
  layout::DescriptionWriter out;
  out.add(std::ssize(launch.inputs));
  for (const StreamInput& input : launch.inputs) {
    out.add(input.streaming, input.arrangement);
    out.add(input.offset * size_of(input.streaming.pieces.dtype));
    out.add(program.buffers[input.storage].offset);
  }
  out.add(int64_t{launch.is_collapsed});
  out.add(int64_t{launch.is_serial});
  for (const Launch& variant : launch.variants) {
    out.add(program.kernels[variant.kernel].shards);
    out.add(program.kernels[variant.kernel].cycles);
    Ints roles;
    for (const BufferId buffer : variant.buffers) {
      const auto input = std::ranges::find(launch.inputs, buffer, &StreamInput::storage);
      roles.push_back(input != launch.inputs.end() ? input - launch.inputs.begin()
                      : buffer == launch.position  ? runtime::kPositionSlot
                                                   : runtime::kSharedSlot);
    }
    out.add(roles);
  }
  return out.numbers;
}

}  // namespace tx::loop
