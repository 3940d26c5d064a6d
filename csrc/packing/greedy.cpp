#include "packing/greedy.h"

#include <map>
#include <set>

#include "packing/occupancy.h"

namespace tx::packing {
namespace {

// The unplaced items as points (begin, end) of a k-d tree. The middle of each range of points is its root.
class Waiting {
 public:
  Waiting(const Problem& problem, const Order& order, Budget& budget) : budget_(budget) {
    for (int rank = 0; rank < std::ssize(order); ++rank) {
      const Item& item = problem.items[order[rank]];
      if (!item.pin) points_.push_back({item.begin, item.end, rank});
    }
    build(0, size(), true);
  }

  bool is_empty() const { return points_.empty() || points_[size() / 2].best_rank == kNone; }

  // Removes the most urgent item that lies within [begin, end), and gives its rank.
  std::optional<int> take(int begin, int end) {
    Query query{begin, end};
    find(0, size(), query);
    budget_.spend(8 * query.visits);
    if (query.rank == kNone) return std::nullopt;
    remove(0, size(), query.position);
    return query.rank;
  }

 private:
  static constexpr int kNone = INT32_MAX;
  struct Point {
    int begin, end, rank;
    int best_rank, latest_begin, earliest_end;  // of what is left in its subtree
  };
  struct Query {
    int begin, end;
    int rank = kNone, position = -1;
    int64_t visits = 0;
  };

  int size() const { return static_cast<int>(points_.size()); }
  int best_rank(int low, int high) const { return low < high ? points_[(low + high) / 2].best_rank : kNone; }

  void build(int low, int high, bool cuts_by_begin) {
    if (low == high) return;
    const int middle = (low + high) / 2;
    std::ranges::nth_element(
        points_.begin() + low, points_.begin() + middle, points_.begin() + high, {},
        [&](const Point& point) { return std::pair(cuts_by_begin ? point.begin : point.end, point.rank); });
    budget_.spend(4 * (high - low));
    build(low, middle, !cuts_by_begin);
    build(middle + 1, high, !cuts_by_begin);
    summarise(low, high);
  }

  void summarise(int low, int high) {
    const int middle = (low + high) / 2;
    Point& root = points_[middle];
    root.best_rank = root.rank;
    root.latest_begin = root.rank == kNone ? -1 : root.begin;
    root.earliest_end = root.rank == kNone ? kNone : root.end;
    for (const auto& [from, to] : {std::pair(low, middle), std::pair(middle + 1, high)}) {
      if (from == to) continue;
      const Point& child = points_[(from + to) / 2];
      root.best_rank = std::min(root.best_rank, child.best_rank);
      root.latest_begin = std::max(root.latest_begin, child.latest_begin);
      root.earliest_end = std::min(root.earliest_end, child.earliest_end);
    }
  }

  void find(int low, int high, Query& query) const {
    if (best_rank(low, high) >= query.rank) return;
    ++query.visits;
    const int middle = (low + high) / 2;
    const Point& root = points_[middle];
    if (root.latest_begin < query.begin || root.earliest_end > query.end) return;
    if (root.rank < query.rank && root.begin >= query.begin && root.end <= query.end) {
      query.rank = root.rank;
      query.position = middle;
    }
    const bool left_first = best_rank(low, middle) < best_rank(middle + 1, high);
    if (left_first) find(low, middle, query);
    find(middle + 1, high, query);
    if (!left_first) find(low, middle, query);
  }

  void remove(int low, int high, int position) {
    const int middle = (low + high) / 2;
    if (position < middle) remove(low, middle, position);
    if (position > middle) remove(middle + 1, high, position);
    if (position == middle) points_[middle].rank = kNone;
    summarise(low, high);
  }

  std::vector<Point> points_;
  Budget& budget_;
};

// The height that is reached in each section, as level stretches.
class Skyline {
 public:
  struct Stretch {
    int begin, end;
    int64_t height;
  };

  explicit Skyline(int sections) : sections_(sections) { insert(0, 0); }

  Stretch lowest() const {
    const auto [height, begin] = *by_height_.begin();
    const auto next = heights_.upper_bound(begin);
    return {begin, next == heights_.end() ? sections_ : next->first, height};
  }

  // Raises a part of a level stretch.
  void raise(const Stretch& level, int begin, int end, int64_t height) {
    if (end < level.end) insert(end, level.height);
    erase(begin);
    if (height_at(begin - 1) != height) insert(begin, height);
    if (height_at(end) == height) erase(end);
  }

  void raise_to_lower_neighbour(const Stretch& level) {
    const int64_t left = height_at(level.begin - 1).value_or(kTooHigh), right = height_at(level.end).value_or(kTooHigh);
    raise(level, level.begin, level.end, std::min(left, right));
  }

 private:
  std::optional<int64_t> height_at(int section) const {
    if (section < 0 || section >= sections_) return std::nullopt;
    return std::prev(heights_.upper_bound(section))->second;
  }

  void insert(int begin, int64_t height) {
    heights_.emplace(begin, height);
    by_height_.emplace(height, begin);
  }

  void erase(int begin) {
    if (const auto entry = heights_.extract(begin)) by_height_.erase({entry.mapped(), begin});
  }

  const int sections_;
  std::map<int, int64_t> heights_;  // by the first section of each stretch
  std::set<std::pair<int64_t, int>> by_height_;
};

Offsets place_pinned(const Problem& problem, Occupancy& occupancy) {
  Offsets offsets(problem.count());
  for (int k = 0; k < problem.count(); ++k) {
    if (const Item& item = problem.items[k]; item.pin) occupancy.add(item, offsets[k] = *item.pin);
  }
  return offsets;
}

}  // namespace

std::optional<Offsets> fill_valleys(const Problem& problem, const Order& order, bool must_finish, Budget& budget) {
  Occupancy pinned(problem.sections(), budget);
  Offsets offsets = place_pinned(problem, pinned);
  Skyline skyline(problem.sections());
  for (Waiting waiting(problem, order, budget); !waiting.is_empty(); budget.spend(200)) {
    if (!must_finish && budget.is_over()) return std::nullopt;
    const Skyline::Stretch valley = skyline.lowest();
    if (const std::optional<int> rank = waiting.take(valley.begin, valley.end)) {
      const Item& item = problem.items[order[*rank]];
      const int64_t offset = offsets[order[*rank]] = pinned.lowest_free(item, valley.height);
      skyline.raise(valley, item.begin, item.end, capped_sum(offset, item.size));
    } else {
      skyline.raise_to_lower_neighbour(valley);
    }
  }
  return offsets;
}

std::optional<Offsets> first_fit(const Problem& problem, const Order& order, bool follows_hints, Budget& budget) {
  Occupancy occupancy(problem.sections(), budget);
  Offsets offsets = place_pinned(problem, occupancy);
  for (const int k : order) {
    if (budget.is_over()) return std::nullopt;
    const Item& item = problem.items[k];
    if (item.pin) continue;
    const bool takes_hint = follows_hints && item.hint && occupancy.lowest_free(item, *item.hint) == *item.hint;
    offsets[k] = takes_hint ? *item.hint : occupancy.lowest_free(item, 0);
    occupancy.add(item, offsets[k]);
  }
  return offsets;
}

}  // namespace tx::packing
