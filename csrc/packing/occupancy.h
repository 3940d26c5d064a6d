// What the items placed so far take up, for finding the lowest place where another one fits.
#pragma once

#include "packing/budget.h"
#include "packing/problem.h"

namespace tx::packing {

// A binary tree over the sections. Each node has runs of taken grains, merged where they touch, so the cost of a
// query follows the number of runs that it must step over and not the number of items.
class Occupancy {
 public:
  Occupancy(int sections, Budget& budget);

  void add(const Item& item, int64_t offset);
  // The lowest aligned offset from `start` on at which the item overlaps nothing, or kTooHigh.
  int64_t lowest_free(const Item& item, int64_t start);

 private:
  struct Run {
    int64_t bottom, top;
  };
  using Runs = std::vector<Run>;
  struct Node {
    Runs throughout;  // of the pieces that span this node but not its parent
    Runs anywhere;    // of those, and of the pieces that start or end inside it
  };
  // The runs that a piece has yet to pass.
  struct Cursor {
    const Run *next, *end;
    const Piece* piece;
  };

  template <class Visit>
  void visit_nodes(const Piece& piece, int node, int begin, int end, const Visit& visit);
  void merge(Runs& runs, Run run);

  const int sections_;
  Budget& budget_;
  std::vector<Node> nodes_;
  std::vector<Cursor> cursors_;
};

}  // namespace tx::packing
