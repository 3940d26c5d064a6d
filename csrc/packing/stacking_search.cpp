#include "packing/stacking_search.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace tx::packing {
namespace {

constexpr int64_t kDeadEndsInShortestRun = 30;
constexpr double kBlameGrowth = 1.02;
constexpr double kPriorityNoise = 0.6;
constexpr double kFlushEdgeBonus = 5;
constexpr int64_t kLevels = 4096;  // heights count as flush within the capacity over this

// Luby's sequence 1, 1, 2, 1, 1, 2, 4, ... It grows without bound, which keeps the search complete.
int64_t run_length(uint64_t run) {
  while (!std::has_single_bit(run + 1)) run -= std::bit_floor(run) - 1;
  return static_cast<int64_t>(std::bit_floor(run));
}

bool are_interchangeable(const Item& a, const Item& b) {
  return a.size == b.size && a.alignment == b.alignment && a.pin == b.pin && a.pieces == b.pieces;
}

}  // namespace

StackingSearch::StackingSearch(const Problem& problem, Budget& budget, Random random)
    : problem_(problem),
      budget_(budget),
      neighbours_(problem.count()),
      barriers_(problem.count()),
      items_(problem.count()),
      states_(problem.count()),
      crossings_(problem.sections()),
      lowest_floors_(problem.sections()),
      least_tops_(problem.sections()),
      priorities_(problem.count()),
      blame_(problem.sections()),
      random_(random) {
  const auto connect = [&](int item, const Piece& own, int other, const Piece& others) {
    std::vector<Neighbour>& known = neighbours_[item];
    if (known.empty() || known.back().item != other) known.push_back({other, 1, 1});
    known.back().above = std::max(known.back().above, own.top - others.bottom);
    known.back().below = std::max(known.back().below, others.top - own.bottom);
  };
  for_each_meeting(problem, [&](int a, const Piece& of_a, int b, const Piece& of_b) {
    connect(a, of_a, b, of_b);
    connect(b, of_b, a, of_a);
    budget.spend(20);
  });
  for (int k = 0; k < problem.count(); ++k) {
    if (problem.items[k].pin) continue;
    for (const auto& [other, above, below] : neighbours_[k]) {
      if (const auto& pin = problem.items[other].pin) barriers_[k].push_back({*pin - above, *pin + below});
    }
    std::ranges::sort(barriers_[k], {}, [](const Barrier& barrier) { return std::pair(barrier.from, barrier.to); });
  }
  can_reorder_stacks_ = std::ranges::all_of(problem.items, [](const Item& item) {
    const auto is_whole = [&](const Piece& piece) { return piece.top - piece.bottom == item.size; };
    return !item.pin && item.alignment == 1 && std::ranges::all_of(item.pieces, is_whole);
  });
}

Attempt StackingSearch::run(int64_t capacity, int64_t steps) {
  capacity_ = capacity;
  for (const int64_t start = budget_.spent(); budget_.spent() - start < steps && !budget_.is_over();) {
    restart();
    if (solve_apart(items_)) {
      Offsets offsets;
      for (const State& state : states_) offsets.push_back(state.floor);
      return {Outcome::Found, std::move(offsets)};
    }
    if (!has_given_up_) return {Outcome::Impossible};
  }
  return {Outcome::Undecided};
}

void StackingSearch::restart() {
  dead_ends_left_ = kDeadEndsInShortestRun * run_length(++restarts_);
  has_given_up_ = false;
  trail_.clear();
  std::iota(items_.begin(), items_.end(), 0);
  std::ranges::fill(crossings_, 0);
  // No one measure suits all problems. Each favours long lifetimes, whose placing lets the rest fall apart.
  const int measure = static_cast<int>(random_.next() * 3);
  for (int k = 0; k < problem_.count(); ++k) {
    const Item& item = problem_.items[k];
    states_[k] = {lowest_allowed(k, item.pin.value_or(0))};
    for (int section = item.begin + 1; section < item.end; ++section) ++crossings_[section];
    const double noise = 1 + kPriorityNoise * random_.next();
    const double length = item.length() * noise, size = static_cast<double>(item.size) * noise;
    priorities_[k] = measure == 0 ? length : measure == 1 ? length * size : length * length * size;
    budget_.spend(item.length() + 10);
  }
}

bool StackingSearch::solve_apart(Group group) {
  std::ranges::sort(group);
  budget_.spend(40 * std::ssize(group));
  std::vector<std::pair<double, Group>> parts;
  for (auto first = group.begin(); first != group.end();) {
    const int begin = problem_.items[*first].begin;
    int end = problem_.items[*first].end;
    auto last = first + 1;
    for (; last != group.end() && problem_.items[*last].begin < end; ++last) {
      end = std::max(end, problem_.items[*last].end);
    }
    std::ranges::sort(first, last, {}, [&](int item) { return std::pair(floor(item), item); });
    parts.emplace_back(*std::max_element(blame_.begin() + begin, blame_.begin() + end), Group(first, last));
    first = last;
  }
  // The likeliest to fail goes first.
  std::ranges::stable_sort(parts, std::greater<>(), [](const auto& part) { return part.first; });
  return std::ranges::all_of(parts, [&](const auto& part) { return solve(part.second); });
}

// On failure, the caller undoes the changes.
bool StackingSearch::solve(Group group) {
  if (group.empty()) return true;
  while (!has_given_up_) {
    if (!lift_deferred(group) || !has_room(group)) {
      note_dead_end();
      return false;
    }
    const std::optional<int> base = find_base(group);
    const int item = base ? *base : choose(group);
    const auto position = std::ranges::find(group, item);
    std::rotate(group.begin(), position, position + 1);

    has_given_up_ = budget_.is_over();
    const size_t trail_size = trail_.size();
    const bool falls_apart = place(item);
    if (falls_apart ? solve_apart(group.subspan(1)) : solve(group.subspan(1))) return true;
    if (base) return false;
    undo(trail_size);
    defer(item, group);
  }
  return false;
}

// A deferred item must come to rest on an unplaced neighbour.
bool StackingSearch::lift_deferred(Group group) {
  int64_t lowest = kTooHigh;
  for (const int item : group) {
    if (!states_[item].is_deferred()) lowest = std::min(lowest, floor(item));
  }
  for (const int item : group) {
    if (!states_[item].is_deferred()) continue;
    int64_t rest = kTooHigh, free_until = kTooHigh;
    for (const Neighbour& neighbour : neighbours_[item]) {
      if (states_[neighbour.item].is_placed) continue;
      const int64_t offset = std::max(lowest, floor(neighbour.item));
      rest = std::min(rest, capped_sum(offset, neighbour.below));
      free_until = std::min(free_until, offset);
    }
    budget_.spend(std::ssize(neighbours_[item]));
    // It could then move to the offset that it was refused, where no plan has it.
    const int64_t refused = states_[item].deferred_from;
    if (free_until - refused >= problem_.items[item].size) return false;
    if (rest > floor(item)) change(item, {lowest_allowed(item, rest), refused});
  }
  return true;
}

// Taken alone, a section is lowest when its items are stacked in the order of their floors. Sorts the group so.
bool StackingSearch::has_room(Group group) {
  bool fits = true;
  int64_t steps = 100;
  begin_ = problem_.sections();
  end_ = 0;
  for (size_t next = 0; next < group.size(); ++next) {
    const int moved = group[next];
    const Item& item = problem_.items[moved];
    fits &= floor(moved) <= capacity_ - item.size;
    if (item.pin && floor(moved) > *item.pin) {
      for (int section = item.begin; section < item.end; ++section) blame_[section] += next_blame_;
      fits = false;
    }
    begin_ = std::min(begin_, item.begin);
    end_ = std::max(end_, item.end);
    // Insertion sort, as few floors have changed.
    size_t slot = next;
    for (; slot > 0 && floor(group[slot - 1]) > floor(moved); --slot) group[slot] = group[slot - 1];
    group[slot] = moved;
    steps += 20 + static_cast<int64_t>(next - slot);
  }

  std::fill(lowest_floors_.begin() + begin_, lowest_floors_.begin() + end_, kTooHigh);
  std::fill(least_tops_.begin() + begin_, least_tops_.begin() + end_, 0);
  for (const int item : group) {
    const int64_t offset = floor(item);
    for (const auto [begin, end, bottom, top] : problem_.items[item].pieces) {
      for (int section = begin; section < end; ++section) {
        least_tops_[section] = std::max<uint64_t>(least_tops_[section], offset) + (top - bottom);
        lowest_floors_[section] = std::min(lowest_floors_[section], offset);
      }
      steps += end - begin;
    }
  }
  budget_.spend(steps);

  for (int section = begin_; section < end_; ++section) {
    if (least_tops_[section] <= static_cast<uint64_t>(capacity_)) continue;
    blame_[section] += next_blame_;
    fits = false;
  }
  return fits;
}

void StackingSearch::note_dead_end() {
  has_given_up_ = --dead_ends_left_ < 0;
  next_blame_ *= kBlameGrowth;
  if (next_blame_ < 1e50) return;
  for (double& blame : blame_) blame /= next_blame_;
  next_blame_ = 1;
}

// On level ground, an item that lives as long as its whole group can trade places with everything beneath it.
std::optional<int> StackingSearch::find_base(Group group) const {
  if (!can_reorder_stacks_ || floor(group.front()) != floor(group.back())) return std::nullopt;
  for (const int item : group) {
    const Piece& piece = problem_.items[item].pieces.front();
    if (piece.begin == begin_ && piece.end == end_) return item;
  }
  return std::nullopt;
}

// Among the lowest items, the most appealing of those that live in the most blamed section.
int StackingSearch::choose(Group group) {
  const int64_t lowest = floor(group.front());
  int section = -1;
  for (int other = begin_; other < end_; ++other) {
    if (lowest_floors_[other] == lowest && (section < 0 || blame_[other] > blame_[section])) section = other;
  }
  int chosen = -1;
  double best = -1;
  for (const int item : group) {
    if (floor(item) > lowest) break;
    if (section < problem_.items[item].begin || section >= problem_.items[item].end) continue;
    if (const double own = appeal(item); own > best) std::tie(chosen, best) = std::pair(item, own);
  }
  return chosen;
}

// Edges that are flush with what lies beside them leave a skyline with fewer steps, and so with less waste.
double StackingSearch::appeal(int k) const {
  const Item& item = problem_.items[k];
  double appeal = priorities_[k];
  const auto is_nearly_top = [&](int64_t wall) { return std::abs(wall - floor(k) - item.size) <= capacity_ / kLevels; };
  for (const int beside : {item.begin - 1, item.end}) {
    const int64_t wall = beside < begin_ || beside >= end_ ? kTooHigh : lowest_floors_[beside];
    if (wall > floor(k)) appeal *= kFlushEdgeBonus;
    if (is_nearly_top(wall)) appeal *= kFlushEdgeBonus;
  }
  for (const Barrier& barrier : barriers_[k]) {
    if (barrier.from == floor(k)) return appeal * kFlushEdgeBonus * kFlushEdgeBonus;
  }
  return appeal;
}

// The first from `offset` on that is aligned and clear of the pins.
int64_t StackingSearch::lowest_allowed(int item, int64_t offset) const {
  const int64_t alignment = problem_.items[item].alignment;
  offset = align_up(offset, alignment);
  for (const auto& [from, to] : barriers_[item]) {
    if (offset <= from) break;
    if (offset < to) offset = align_up(to, alignment);
  }
  return offset;
}

// Says whether that may have cut its group in two.
bool StackingSearch::place(int k) {
  const int64_t offset = floor(k);
  change(k, {.floor = offset, .is_placed = true});
  for (const Neighbour& neighbour : neighbours_[k]) {
    const State& state = states_[neighbour.item];
    if (state.is_placed) continue;
    const int64_t rest = offset + neighbour.above;
    if (rest <= state.floor && !state.is_deferred()) continue;
    change(neighbour.item, {lowest_allowed(neighbour.item, std::max(rest, state.floor))});
  }
  budget_.spend((3 + std::ssize(barriers_[k])) * std::ssize(neighbours_[k]));
  bool cuts = false;
  for (int section = problem_.items[k].begin + 1; section < problem_.items[k].end; ++section) {
    cuts |= --crossings_[section] == 0;
  }
  return cuts;
}

void StackingSearch::defer(int item, Group group) {
  const int64_t refused = floor(item);
  for (const int other : group) {
    if (floor(other) == refused && are_interchangeable(problem_.items[item], problem_.items[other])) {
      change(other, {refused + 1, refused});
    }
  }
}

void StackingSearch::change(int item, const State& state) {
  trail_.emplace_back(item, states_[item]);
  states_[item] = state;
}

void StackingSearch::undo(size_t trail_size) {
  for (; trail_.size() > trail_size; trail_.pop_back()) {
    const auto& [k, before] = trail_.back();
    if (states_[k].is_placed) {
      for (int section = problem_.items[k].begin + 1; section < problem_.items[k].end; ++section) ++crossings_[section];
    }
    states_[k] = before;
  }
}

}  // namespace tx::packing
