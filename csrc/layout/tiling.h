// Moves a whole tensor between plain, strided memory and a layout.
#pragma once

#include "layout/geometry.h"

namespace tx::layout {

class Tiling {
 public:
  // `strides` are those of the plain side, in elements.
  Tiling(const Type& type, const Ints& strides);

  // The work is in parts that touch different bytes, so threads may divide them.
  int64_t parts() const { return outer_rows_ * stripes_ * chunks_; }
  void tile(const void* plain, void* stored, int64_t first_part, int64_t end_part) const;
  void untile(const void* stored, void* plain, int64_t first_part, int64_t end_part) const;
  // Must come before `tile`, as it writes whole tiles.
  void fill_padding(void* stored) const;

  int64_t bytes() const { return geometry_.collapsed().total() * element_bytes_; }

  // `length` coordinates of one axis that are evenly spaced on both sides. In bytes.
  struct Run {
    int64_t from, from_stride, to, to_stride, length;
  };

 private:
  void copy(const char* from, char* to, bool is_tiling, int64_t first_part, int64_t end_part) const;
  void find_runs(int64_t axis, int64_t begin, int64_t end, int64_t longest, bool is_tiling,
                 std::vector<Run>& runs) const;

  Geometry geometry_;
  DType dtype_;
  Padding pad_;
  int64_t element_bytes_;
  std::vector<IndexMap::Axis> plain_, stored_;  // at least two, the same on both sides but for their levels
  int64_t outer_rows_ = 1, stripes_, chunks_;
};

}  // namespace tx::layout
