#include "packing/problem.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace tx::packing {
namespace {

// A request's live bytes, stretch by stretch.
struct Outline {
  int request;
  std::vector<Gap> stretches;
};

std::optional<int64_t> usable_hint(const Request& request) {
  return request.hint && *request.hint % request.alignment == 0 ? request.hint : std::nullopt;
}

std::vector<Gap> live_stretches(const Request& request) {
  std::vector<Gap> stretches;
  const auto add = [&](const Gap& stretch) {
    if (stretch.lower < stretch.upper && stretch.bottom < stretch.top) stretches.push_back(stretch);
  };
  int64_t now = request.lower;
  for (const Gap& gap : request.gaps) {
    add({now, gap.lower, 0, request.size});
    add(gap);
    now = gap.upper;
  }
  add({now, request.upper, 0, request.size});
  return stretches;
}

// A section ends only where an end directly follows a start. At any other moment, what is live is a subset of what
// is live in a section next to it.
class Sections {
 public:
  explicit Sections(std::span<const Outline> outlines) {
    std::vector<std::pair<int64_t, bool>> events;  // true for a start, which sorts after the ends
    for (const Outline& outline : outlines) {
      for (const Gap& stretch : outline.stretches) {
        events.emplace_back(stretch.lower, true);
        events.emplace_back(stretch.upper, false);
      }
    }
    std::ranges::sort(events);
    for (size_t k = 1; k < events.size(); ++k) {
      if (events[k - 1].second && !events[k].second) ends_.push_back(events[k].first);
    }
  }

  int count() const { return static_cast<int>(ends_.size()); }
  int at(int64_t moment) const { return static_cast<int>(std::ranges::upper_bound(ends_, moment) - ends_.begin()); }

 private:
  std::vector<int64_t> ends_;
};

std::vector<int64_t> find_load(const std::vector<Item>& items, int sections) {
  std::vector<__int128> changes(sections + 1);
  for (const Item& item : items) {
    for (const Piece& piece : item.pieces) {
      changes[piece.begin] += piece.top - piece.bottom;
      changes[piece.end] -= piece.top - piece.bottom;
    }
  }
  std::vector<int64_t> load;
  __int128 live = 0;
  for (int section = 0; section < sections; ++section) {
    live += changes[section];
    load.push_back(static_cast<int64_t>(std::min<__int128>(live, kTooHigh)));
  }
  return load;
}

Problem make_problem(std::span<const Outline> outlines, const std::vector<Request>& requests, int64_t grain) {
  const Sections sections(outlines);
  Problem problem;
  for (const Outline& outline : outlines) {
    const Request& request = requests[outline.request];
    Item item{.request = outline.request,
              .size = request.size / grain,
              .alignment = std::max<int64_t>(request.alignment / grain, 1)};
    if (request.pin) item.pin = *request.pin / grain;
    if (usable_hint(request)) item.hint = *request.hint / grain;
    for (const auto& [lower, upper, bottom, top] : outline.stretches) {
      item.pieces.push_back({sections.at(lower), sections.at(upper), bottom / grain, top / grain});
    }
    item.lower = outline.stretches.front().lower, item.upper = outline.stretches.back().upper;
    item.begin = item.pieces.front().begin;
    item.end = item.pieces.back().end;
    problem.items.push_back(std::move(item));
  }
  problem.load = find_load(problem.items, sections.count());
  return problem;
}

}  // namespace

int64_t Problem::height_of(const Offsets& offsets) const {
  int64_t height = 0;
  for (int k = 0; k < count(); ++k) height = std::max(height, capped_sum(offsets[k], items[k].size));
  return height;
}

bool Problem::can_interlock() const {
  return std::ranges::any_of(items, [](const Item& item) {
    return std::ranges::any_of(item.pieces, [](const Piece& piece) { return piece.bottom > 0; });
  });
}

int64_t find_grain(const std::vector<Request>& requests) {
  int64_t grain = 0;
  for (const Request& request : requests) {
    grain = std::gcd(std::gcd(grain, request.size), request.pin.value_or(0));
    grain = std::gcd(grain, usable_hint(request).value_or(0));
    for (const Gap& gap : request.gaps) grain = std::gcd(grain, std::gcd(gap.bottom, gap.top));
  }
  // Each alignment must divide the grain, or be a multiple of it.
  for (int64_t before = 0; before != grain;) {
    before = grain;
    for (const Request& request : requests) {
      if (grain % request.alignment != 0) grain = std::gcd(grain, request.alignment);
    }
  }
  return std::max<int64_t>(grain, 1);
}

std::vector<Problem> split_into_problems(const std::vector<Request>& requests, int64_t grain) {
  std::vector<Outline> outlines;
  for (int k = 0; k < std::ssize(requests); ++k) {
    std::vector<Gap> stretches = live_stretches(requests[k]);
    if (!stretches.empty()) outlines.push_back({k, std::move(stretches)});
  }
  // The later keys make the plan independent of the order of the requests.
  std::ranges::stable_sort(outlines, {}, [&](const Outline& outline) {
    return std::tuple(outline.stretches.front().lower, outline.stretches.back().upper, requests[outline.request].size);
  });

  std::vector<Problem> problems;
  for (auto first = outlines.begin(); first != outlines.end();) {
    int64_t upper = first->stretches.back().upper;
    auto last = first + 1;
    for (; last != outlines.end() && last->stretches.front().lower < upper; ++last) {
      upper = std::max(upper, last->stretches.back().upper);
    }
    problems.push_back(make_problem({first, last}, requests, grain));
    first = last;
  }
  return problems;
}

}  // namespace tx::packing
