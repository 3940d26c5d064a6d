#include "packing/occupancy.h"

#include <algorithm>

namespace tx::packing {

Occupancy::Occupancy(int sections, Budget& budget) : sections_(sections), budget_(budget), nodes_(2 * sections) {}

// Visits the largest nodes that the piece spans, and their ancestors. Nodes are numbered in preorder.
template <class Visit>
void Occupancy::visit_nodes(const Piece& piece, int node, int begin, int end, const Visit& visit) {
  const bool is_spanned = piece.begin <= begin && end <= piece.end;
  visit(nodes_[node], is_spanned);
  if (is_spanned) return;
  const int middle = (begin + end) / 2;
  if (piece.begin < middle) visit_nodes(piece, node + 1, begin, middle, visit);
  if (piece.end > middle) visit_nodes(piece, node + 2 * (middle - begin), middle, end, visit);
}

void Occupancy::merge(Runs& runs, Run run) {
  const auto first = std::ranges::lower_bound(runs, run.bottom, {}, &Run::top);
  budget_.spend(20 + (runs.end() - first) / 4);
  auto last = first;
  for (; last != runs.end() && last->bottom <= run.top; ++last) {
    run = {std::min(run.bottom, last->bottom), std::max(run.top, last->top)};
  }
  if (first == last) {
    runs.insert(first, run);
  } else {
    *first = run;
    runs.erase(first + 1, last);
  }
}

void Occupancy::add(const Item& item, int64_t offset) {
  for (const Piece& piece : item.pieces) {
    const Run run{capped_sum(offset, piece.bottom), capped_sum(offset, piece.top)};
    visit_nodes(piece, 0, 0, sections_, [&](Node& node, bool is_spanned) {
      merge(node.anywhere, run);
      if (is_spanned) merge(node.throughout, run);
    });
  }
}

int64_t Occupancy::lowest_free(const Item& item, int64_t start) {
  cursors_.clear();
  for (const Piece& piece : item.pieces) {
    visit_nodes(piece, 0, 0, sections_, [&](const Node& node, bool is_spanned) {
      const Runs& runs = is_spanned ? node.anywhere : node.throughout;
      if (!runs.empty()) cursors_.push_back({runs.data(), runs.data() + runs.size(), &piece});
    });
  }
  const int64_t highest = kTooHigh - item.size;
  int64_t offset = align_up(start, item.alignment);
  for (int64_t before = -1; before != offset;) {
    before = offset;
    int64_t steps = 0;
    for (auto& [next, end, piece] : cursors_) {
      for (++steps; next != end && offset < highest && next->bottom < offset + piece->top; ++next, ++steps) {
        if (next->top > offset + piece->bottom) offset = align_up(next->top - piece->bottom, item.alignment);
      }
    }
    budget_.spend(2 * steps);
  }
  return offset < highest ? offset : kTooHigh;
}

}  // namespace tx::packing
