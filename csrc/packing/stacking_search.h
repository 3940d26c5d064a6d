// A depth-first search that stacks items from the bottom up.
//
// Any plan stays valid when each item sinks until it rests on another, so only such plans are tried. Every unplaced
// item has a floor, the lowest offset left to it. A step takes an item with the lowest floor, and either places it
// there or defers it until something has been placed beneath it. A branch ends when a section cannot hold its
// unplaced items above their floors, or when a deferred item would leave a hole that it could fill itself.
// Stretches of time that no unplaced item connects are solved apart.
//
// An early mistake is costly to undo, so the search restarts with other priorities and a growing allowance of dead
// ends. It remembers which sections overflowed, and fills those first.
#pragma once

#include <span>

#include "packing/budget.h"
#include "packing/problem.h"

namespace tx::packing {

class StackingSearch {
 public:
  StackingSearch(const Problem& problem, Budget& budget, Random random = {});

  // Works for about `steps`, and keeps what it has learnt for the next call. `Impossible` is a proof unless the
  // problem has items that can interlock.
  Attempt run(int64_t capacity, int64_t steps);

 private:
  using Group = std::span<int>;  // unplaced items that are solved together

  struct Neighbour {
    int item;
    int64_t above, below;  // the least distance between the offsets, if the neighbour lies on that side
  };
  // At an offset strictly between these, an item would overlap a pinned one.
  struct Barrier {
    int64_t from, to;
  };
  struct State {
    int64_t floor = 0;
    int64_t deferred_from = -1;  // the offset that it was refused
    bool is_placed = false;

    bool is_deferred() const { return deferred_from >= 0; }
  };

  void restart();
  bool solve_apart(Group group);
  bool solve(Group group);
  bool lift_deferred(Group group);
  bool has_room(Group group);
  void note_dead_end();
  std::optional<int> find_base(Group group) const;
  int choose(Group group);
  double appeal(int item) const;
  int64_t lowest_allowed(int item, int64_t offset) const;
  bool place(int item);
  void defer(int item, Group group);
  void change(int item, const State& state);
  void undo(size_t trail_size);
  int64_t floor(int item) const { return states_[item].floor; }

  const Problem& problem_;
  Budget& budget_;
  std::vector<std::vector<Neighbour>> neighbours_;
  std::vector<std::vector<Barrier>> barriers_;  // of each item, in order of `from`
  bool can_reorder_stacks_;                     // there is no pin, alignment or window to prevent it

  int64_t capacity_ = 0;
  std::vector<int> items_;
  std::vector<State> states_;
  std::vector<std::pair<int, State>> trail_;
  std::vector<int> crossings_;  // how many unplaced items live in both a section and the one before it

  // Left by `has_room`, for the sections [begin_, end_) of its group.
  int begin_ = 0, end_ = 0;
  std::vector<int64_t> lowest_floors_;
  std::vector<uint64_t> least_tops_;  // unsigned, as a floor plus a load may pass 2^63

  std::vector<double> priorities_;
  std::vector<double> blame_;  // by section
  double next_blame_ = 1;      // grows, so that old dead ends fade
  Random random_;
  int64_t restarts_ = 0, dead_ends_left_ = 0;
  bool has_given_up_ = false;
};

}  // namespace tx::packing
