#include "layout/tiling.h"

#include <algorithm>
#include <cstring>

#include "layout/padding.h"
#include "layout/transfers.h"
#include "support/processor.h"

namespace tx::layout {
namespace {

using Run = Tiling::Run;

// A part is so many rows by so many columns.
constexpr int64_t kStripeRows = 256;
constexpr int64_t kChunkColumns = 16 << 10;
// Where a side is not contiguous, a block this wide keeps its cache lines until they are used up.
constexpr int64_t kBlockSide = 64;
// A larger tensor does not stay in the cache, so its lines are written without being read first.
constexpr int64_t kUncachedBytes = 16 << 20;
constexpr int64_t kLineBytes = 64;
constexpr size_t kRunsAhead = 4;  // how far untiling prefetches

struct Wide {
  uint64_t halves[2];
};

template <class Action>
void with_element_type(int64_t bytes, Action action) {
  switch (bytes) {
    case 1: return action(uint8_t{});
    case 2: return action(uint16_t{});
    case 4: return action(uint32_t{});
    case 8: return action(uint64_t{});
    default: return action(Wide{});
  }
}

// Short rows are the rule, and a call to memcpy would cost as much as the copy.
inline void copy_row(const char* from, char* to, int64_t bytes) {
  if (bytes % 32 != 0 || bytes > 512) return void(std::memcpy(to, from, bytes));
  for (int64_t done = 0; done < bytes; done += 32) std::memcpy(to + done, from + done, 32);
}

// `to` and `bytes` are whole cache lines.
inline void write_past_cache(const char* from, char* to, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += kLineBytes) write_line_uncached(from + line, to + line);
}

// Each of `columns` is contiguous on both sides. The source is read in order, which is what the prefetcher can follow,
// unless that would scatter single cache lines.
template <auto kCopy>
void copy_band(const char* from, char* to, Run band, const std::vector<Run>& columns, bool is_tiling) {
  from += band.from;
  to += band.to;
  if (is_tiling && columns[0].length * columns[0].to_stride > kLineBytes) {
    for (int64_t row = 0; row < band.length; ++row, from += band.from_stride, to += band.to_stride) {
      for (const Run& run : columns) kCopy(from + run.from, to + run.to, run.length * run.to_stride);
    }
    return;
  }
  for (size_t k = 0; k < columns.size(); ++k) {
    const char *source = from + columns[k].from,
               *later = from + columns[std::min(k + kRunsAhead, columns.size() - 1)].from;
    char* destination = to + columns[k].to;
    const int64_t bytes = columns[k].length * columns[k].to_stride;
    for (int64_t row = 0; row < band.length; ++row) {
      if (!is_tiling) __builtin_prefetch(later + row * band.from_stride, 0, 2);
      kCopy(source + row * band.from_stride, destination + row * band.to_stride, bytes);
    }
  }
}

// Four by four elements of four bytes.
inline void transpose_square(const char* from, int64_t from_stride, char* to, int64_t to_stride) {
  using Row = uint32_t __attribute__((vector_size(16)));
  Row rows[4];
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k) std::memcpy(&rows[k], from + k * from_stride, sizeof(Row));
  const auto low = [](Row a, Row b) { return Row{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Row a, Row b) { return Row{a[2], b[2], a[3], b[3]}; };
  const Row mixed[] = {low(rows[0], rows[2]), low(rows[1], rows[3]), high(rows[0], rows[2]), high(rows[1], rows[3])};
  const Row columns[] = {low(mixed[0], mixed[1]), high(mixed[0], mixed[1]), low(mixed[2], mixed[3]),
                         high(mixed[2], mixed[3])};
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k) std::memcpy(to + k * to_stride, &columns[k], sizeof(Row));
}

template <class Element>
void copy_scattered(const char* from, char* to, Run outer, Run inner) {
  if (std::abs(outer.to_stride) < std::abs(inner.to_stride) && outer.length > 1) std::swap(outer, inner);
  from += outer.from + inner.from;
  to += outer.to + inner.to;
  int64_t row = 0;
  if (sizeof(Element) == 4 && outer.from_stride == 4 && inner.to_stride == 4 && inner.length % 4 == 0) {
    const auto square = [&](int64_t down, int64_t across) {
      transpose_square(from + 4 * down + across * inner.from_stride, inner.from_stride,
                       to + down * outer.to_stride + 4 * across, outer.to_stride);
    };
    row = outer.length / 4 * 4;
    // Lines that lie far apart evict each other, so that side is the one that is walked along its lines.
    if (inner.from_stride > outer.to_stride) {
      for (int64_t across = 0; across < inner.length; across += 4) {
        for (int64_t down = 0; down < row; down += 4) square(down, across);
      }
    } else {
      for (int64_t down = 0; down < row; down += 4) {
        for (int64_t across = 0; across < inner.length; across += 4) square(down, across);
      }
    }
  }
  for (; row < outer.length; ++row) {
    for (int64_t k = 0; k < inner.length; ++k) {
      std::memcpy(to + row * outer.to_stride + k * inner.to_stride,
                  from + row * outer.from_stride + k * inner.from_stride, sizeof(Element));
    }
  }
}

}  // namespace

Tiling::Tiling(const Type& type, const Ints& strides)
    : geometry_(type),
      dtype_(type.dtype),
      pad_(layout_of(type).pad),
      element_bytes_(size_of(type.dtype)),
      stored_(geometry_.map().axes) {
  const Ints plain_strides = strides_with_rank_two(strides);
  for (IndexMap::Axis axis : stored_) {
    axis.levels.clear();
    int64_t inside = axis.extent();
    for (size_t k = 0; k < axis.dims.size(); ++k) {
      if (axis.extents[k] == 1) continue;
      const int64_t stride = plain_strides[axis.dims[k]];
      if (!axis.levels.empty() && axis.levels.back().stride == stride * axis.extents[k]) axis.levels.pop_back();
      axis.levels.push_back({inside /= axis.extents[k], stride});
    }
    if (axis.levels.empty()) axis.levels.push_back({1, 1});
    plain_.push_back(std::move(axis));
  }
  for (auto* side : {&plain_, &stored_}) {
    if (side->size() == 1) side->insert(side->begin(), IndexMap::Axis{{}, {}, {{1, 0}}});
  }
  for (size_t axis = 0; axis + 2 < stored_.size(); ++axis) outer_rows_ *= stored_[axis].extent();
  stripes_ = ceil_div(stored_.end()[-2].extent(), kStripeRows);
  chunks_ = ceil_div(stored_.back().extent(), kChunkColumns);
}

void Tiling::tile(const void* plain, void* stored, int64_t first_part, int64_t end_part) const {
  copy(static_cast<const char*>(plain), static_cast<char*>(stored), true, first_part, end_part);
}

void Tiling::untile(const void* stored, void* plain, int64_t first_part, int64_t end_part) const {
  copy(static_cast<const char*>(stored), static_cast<char*>(plain), false, first_part, end_part);
}

void Tiling::find_runs(int64_t axis, int64_t begin, int64_t end, int64_t longest, bool is_tiling,
                       std::vector<Run>& runs) const {
  runs.clear();
  end = std::min(end, stored_[axis].extent());
  for (; begin < end; begin += runs.back().length) {
    IndexMap::Run from = plain_[axis].run_at(begin), to = stored_[axis].run_at(begin);
    if (!is_tiling) std::swap(from, to);
    runs.push_back({from.offset * element_bytes_, from.stride * element_bytes_, to.offset * element_bytes_,
                    to.stride * element_bytes_, std::min({from.length, to.length, end - begin, longest})});
  }
}

void Tiling::copy(const char* from, char* to, bool is_tiling, int64_t first_part, int64_t end_part) const {
  const int64_t last = std::ssize(stored_) - 1;
  const bool is_contiguous = plain_[last].levels.back().stride == 1 && stored_[last].levels.back().stride == 1;
  const bool bypasses_cache = bytes() >= kUncachedBytes;
  std::vector<Run> bands, columns;
  for (int64_t part = first_part; part < end_part; ++part) {
    const int64_t chunk = part % chunks_, stripe = part / chunks_ % stripes_;
    const char* source = from;
    char* destination = to;
    for (int64_t axis = last - 2, rest = part / chunks_ / stripes_; axis >= 0; rest /= stored_[axis--].extent()) {
      const int64_t coordinate = rest % stored_[axis].extent();
      source += (is_tiling ? plain_ : stored_)[axis].run_at(coordinate).offset * element_bytes_;
      destination += (is_tiling ? stored_ : plain_)[axis].run_at(coordinate).offset * element_bytes_;
    }
    find_runs(last - 1, stripe * kStripeRows, (stripe + 1) * kStripeRows, kStripeRows, is_tiling, bands);
    if (part == first_part || chunks_ > 1) {
      find_runs(last, chunk * kChunkColumns, (chunk + 1) * kChunkColumns, is_contiguous ? kChunkColumns : kBlockSide,
                is_tiling, columns);
    }
    int64_t column_edges = 0;
    for (const Run& run : columns) column_edges |= run.to | run.length * element_bytes_;
    for (const Run band : bands) {
      if (!is_contiguous) {
        with_element_type(element_bytes_, [&]<class Element>(Element) {
          for (const Run& run : columns) copy_scattered<Element>(source, destination, band, run);
        });
        continue;
      }
      const int64_t edges =
          column_edges | band.to | (band.length > 1 ? band.to_stride : 0) | reinterpret_cast<intptr_t>(destination);
      (bypasses_cache && edges % kLineBytes == 0 ? copy_band<write_past_cache>
                                                 : copy_band<copy_row>)(source, destination, band, columns, is_tiling);
    }
  }
  if (bypasses_cache) finish_uncached_writes();
}

void Tiling::fill_padding(void* stored) const {
  if (geometry_.stored_elements() == geometry_.collapsed().total()) return;
  const layout::Element pattern = padding_element(pad_, dtype_);
  const int64_t last = geometry_.rank() - 1, tile = geometry_.tile().total();
  const Tiles tiles = geometry_.shard_tiles();
  const Ints row_counts(tiles.counts.begin(), tiles.counts.end() - 1);
  with_element_type(element_bytes_, [&]<class Element>(Element value) {
    std::memcpy(&value, pattern.data(), sizeof value);
    Element* row_start = static_cast<Element*>(stored);
    Ints shard(last + 1, 0), full(last + 1), row(last, 0);
    do {
      for (int64_t axis = 0; axis <= last; ++axis)
        full[axis] = geometry_.filled(axis, shard[axis]) / geometry_.tile()[axis];
      do {
        const bool is_inside = std::equal(row.begin(), row.end(), full.begin(), std::less<>());
        std::fill(row_start + (is_inside ? full[last] : 0) * tile, row_start + tiles[last] * tile, value);
        row_start += tiles[last] * tile;
      } while (advance(row, row_counts));
    } while (advance(shard, geometry_.grid()));
  });
}

}  // namespace tx::layout
