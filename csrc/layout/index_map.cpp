#include "layout/index_map.h"

#include <algorithm>
#include <limits>

namespace tx::layout {

IndexMap::Run IndexMap::Axis::run_at(int64_t coordinate) const {
  Run run{0, levels.back().stride, std::numeric_limits<int64_t>::max()};
  for (size_t k = 0; k + 1 < levels.size(); ++k) {
    run.offset += coordinate / levels[k].size * levels[k].stride;
    coordinate %= levels[k].size;
    run.length = std::min(run.length, levels[k].size - coordinate);
  }
  run.offset += coordinate * run.stride;
  return run;
}

void IndexMap::Axis::split(int64_t coordinate, Ints& index) const {
  for (size_t k = dims.size() - 1; k > 0; coordinate /= extents[k--]) index[dims[k]] = coordinate % extents[k];
  index[dims[0]] = coordinate;
}

int64_t IndexMap::Axis::coordinate_of(const Ints& index) const {
  int64_t coordinate = 0;
  for (size_t k = 0; k < dims.size(); ++k) coordinate = coordinate * extents[k] + index[dims[k]];
  return coordinate;
}

IndexMap IndexMap::strided(const Ints& shape, const Ints& strides) {
  IndexMap map;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) map.axes.push_back({{dim}, {shape[dim]}, {{1, strides[dim]}}});
  return map;
}

int64_t IndexMap::offset_of(const Ints& index) const {
  int64_t offset = 0;
  for (const Axis& axis : axes) offset += axis.run_at(axis.coordinate_of(index)).offset;
  return offset;
}

IndexMap::Run IndexMap::run_along(const Ints& index, int64_t dim) const {
  Run along{0, 1, 1};
  for (const Axis& axis : axes) {
    const Run run = axis.run_at(axis.coordinate_of(index));
    along.offset += run.offset;
    int64_t step = 1;
    for (size_t k = axis.dims.size(); k-- > 0; step *= axis.extents[k]) {
      if (axis.dims[k] != dim) continue;
      along.stride = run.stride * step;
      along.length = std::min(step == 1 ? run.length : (run.length - 1) / step + 1, axis.extents[k] - index[dim]);
    }
  }
  return along;
}

}  // namespace tx::layout
