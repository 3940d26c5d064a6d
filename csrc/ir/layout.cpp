#include "ir/layout.h"

#include "support/error.h"

namespace tx {

std::string Layout::text() const {
  const auto sizes = [](const Ints& values) {
    std::string text;
    for (const int64_t value : values) text += str(text.empty() ? "" : "x", value);
    return text;
  };
  std::string text = str("#layout<", kMemoryNames[static_cast<int>(memory)], ", grid=", sizes(grid));
  if (!tile.empty()) text += ", tile=" + sizes(tile);
  if (!faces.empty()) text += ", faces=" + sizes(faces);
  if (!permute.empty()) text += str(", permute=[", join(permute), "]");
  if (collapse != Layout().collapse) {
    text += str(", collapse=[", join(collapse, [](auto range) { return str(range.first, ":", range.second); }), "]");
  }
  if (pad != Padding::Zero) text += str(", pad=", kPaddingNames[static_cast<int>(pad)]);
  return text + ">";
}

std::string Streaming::text() const {
  std::string text = str("pieces=", pieces.text(), " storage=", storage.text());
  if (multicast_axis >= 0) text += str(" multicast=", multicast_axis);
  if (reduced_axis >= 0) text += str(" reduced_axis=", reduced_axis);
  return text;
}

}  // namespace tx
