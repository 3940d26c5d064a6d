#include "packing/blocks.h"

#include <algorithm>
#include <map>

namespace tx::packing {
namespace {

bool is_rectangle(const Item& item) {
  return !item.pin && item.alignment == 1 && item.pieces.size() == 1 &&
         item.pieces[0].top - item.pieces[0].bottom == item.size;
}

class Joiner {
 public:
  Joiner(const Problem& problem, Random& random, Budget& budget) : random_(random), budget_(budget) {
    for (const Item& item : problem.items) moments_.insert(moments_.end(), {item.lower, item.upper});
    std::ranges::sort(moments_);
    moments_.erase(std::unique(moments_.begin(), moments_.end()), moments_.end());
    starting_.resize(moments_.size()), ending_.resize(moments_.size());
    const auto rank = [&](int64_t moment) { return std::ranges::lower_bound(moments_, moment) - moments_.begin(); };
    for (int k = 0; k < problem.count(); ++k) {
      const Item& item = problem.items[k];
      blocks_.push_back({rank(item.lower), rank(item.upper), item.size, {{k, 0}}});
    }
  }

  std::vector<Block> join(int64_t capacity) {
    // Small sizes are often equal by coincidence.
    least_size_ = (int64_t{1} << static_cast<int>(7 * random_.next())) - 1;
    is_bold_ = random_.next() < 0.5;
    add_fillers(capacity);
    // Any one join may be wrong, so some items take part in none.
    const double doubt = random_.next() * random_.next() * 10 / std::ssize(blocks_);
    std::vector<Block> apart;
    for (Block& block : blocks_) {
      if (random_.next() < doubt) apart.push_back(block), block.is_absorbed = true;
    }
    // A stack for which nothing else speaks may be a coincidence, the likelier the shorter it is.
    int guesses = static_cast<int>(random_.next() * random_.next() * std::ssize(blocks_));
    do {
      std::erase_if(blocks_, [](const Block& block) { return block.is_absorbed; });
      for (size_t k = blocks_.size(); k > 1; --k)
        std::swap(blocks_[k - 1], blocks_[static_cast<size_t>(random_.next() * k)]);
      for (size_t k = 0; k < moments_.size(); ++k) starting_[k].clear(), ending_[k].clear();
      for (Block& block : blocks_) starting_[block.lower].push_back(&block), ending_[block.upper].push_back(&block);
      budget_.spend(200 * std::ssize(blocks_));
    } while (!budget_.is_over() && (each(&Joiner::join_chain) || each(&Joiner::join_pinwheel) ||
                                    each(&Joiner::join_stack_for_chain) || join_longest_stacks(guesses)));
    blocks_.insert(blocks_.end(), apart.begin(), apart.end());
    std::erase_if(blocks_, [](const Block& block) { return block.is_absorbed || block.members.empty(); });
    for (Block& block : blocks_) block.lower = moments_[block.lower], block.upper = moments_[block.upper];
    return std::move(blocks_);
  }

 private:
  using ByTime = std::vector<std::vector<Block*>>;

  void add_fillers(int64_t capacity) {
    std::map<int64_t, int64_t> changes;
    for (const Block& block : blocks_) changes[block.lower] -= block.size, changes[block.upper] += block.size;
    changes.begin()->second += capacity, changes.rbegin()->second -= capacity;
    std::vector<std::pair<int64_t, int64_t>> steps;  // of the spare room
    std::ranges::copy_if(changes, std::back_inserter(steps), [](const auto& step) { return step.second != 0; });
    const auto has_step = [&](int64_t change) {
      budget_.spend(std::ssize(steps));
      return std::ranges::any_of(steps, [&](const auto& step) { return step.second == change; });
    };
    for (int slack = 0; slack < 2 && !budget_.is_over();) {
      const size_t before = blocks_.size();
      int64_t room = 0;
      for (auto opening = steps.begin(); opening != steps.end() && (!slack || blocks_.size() == before);
           room += (opening++)->second) {
        int64_t least = room + opening->second, later = least;
        for (auto closing = opening + 1; opening->second > 0 && closing != steps.end() && least > 0; ++closing) {
          const int64_t size = std::min(opening->second, -closing->second), rest = opening->second + closing->second;
          if (size > least_size_ && size <= least &&
              (rest == 0 ||
               (slack && is_bold_ && (has_step(-rest) || opening == steps.begin() || closing + 1 == steps.end())))) {
            blocks_.push_back({opening->first, closing->first, size});
            opening->second -= size, closing->second += size;
            break;
          }
          least = std::min(least, later += closing->second);
        }
        budget_.spend(std::ssize(steps));
      }
      slack = blocks_.size() == before ? slack + 1 : 0;
    }
  }

  bool each(bool (Joiner::*try_join)(Block&)) {
    bool has_joined = false;
    for (Block& block : blocks_) has_joined |= !block.is_absorbed && !budget_.is_over() && (this->*try_join)(block);
    return has_joined;
  }

  template <class Test>
  Block* find(const ByTime& by_time, int64_t moment, const Test& test) {
    const std::vector<Block*>& found = by_time[moment];
    budget_.spend(30 + 2 * std::ssize(found));
    const auto match = std::ranges::find_if(found, [&](Block* block) { return !block->is_absorbed && test(*block); });
    return match == found.end() ? nullptr : *match;
  }

  static void absorb(Block& block, Block& other, int64_t offset) {
    for (const auto& [item, within] : other.members) block.members.emplace_back(item, offset + within);
    block.size = std::max(block.size, offset + other.size), block.upper = std::max(block.upper, other.upper);
    other.is_absorbed = true;
  }

  bool join_chain(Block& block) {
    Block* const next = find(starting_, block.upper,
                             [&](const Block& other) { return other.size == block.size && other.size > least_size_; });
    if (next) absorb(block, *next, 0);
    return next;
  }

  bool join_pinwheel(Block& bottom) {
    return find(starting_, bottom.lower, [&](Block& left) {
      return left.upper < bottom.upper &&
             find(
                 starting_, bottom.upper,
                 [&](Block& right) {
                   const int64_t base = bottom.size, between = right.size - base;
                   const auto from_left = [&](int64_t upper, int64_t size) {
                     return find(starting_, left.upper,
                                 [&](const Block& other) { return other.upper == upper && other.size == size; });
                   };
                   Block* const middle =
                       between > 0 && between < left.size ? from_left(bottom.upper, between) : nullptr;
                   Block* const top = middle ? from_left(right.upper, left.size - between) : nullptr;
                   if (top)
                     absorb(bottom, *top, right.size), absorb(bottom, right, 0), absorb(bottom, left, base),
                         absorb(bottom, *middle, base);
                   return top;
                 });
    });
  }

  // Stacks as many as it takes for the size of a block before or after them.
  bool join_stack_for_chain(Block& block) {
    std::vector<Block*> alike;
    find(starting_, block.lower, [&](Block& other) {
      if (&other != &block && other.upper == block.upper) alike.push_back(&other);
      return alike.size() == kMostStacked;
    });
    const int64_t least = least_size_ << alike.size();
    for (unsigned subset = 1; subset < 1u << alike.size(); ++subset) {
      int64_t size = block.size;
      for (size_t k = 0; k < alike.size(); ++k) size += subset >> k & 1 ? alike[k]->size : 0;
      const auto has_size = [&](const Block& other) { return other.size == size && size > least; };
      if (!find(starting_, block.upper, has_size) && !find(ending_, block.lower, has_size)) continue;
      for (size_t k = 0; k < alike.size(); ++k) {
        if (subset >> k & 1) absorb(block, *alike[k], block.size);
      }
      return true;
    }
    return false;
  }

  bool join_longest_stacks(int& allowed) {
    std::vector<std::tuple<double, Block*, Block*>> pairs;
    for (Block& block : blocks_) {
      Block* const other =
          find(starting_, block.lower, [&](const Block& x) { return &x > &block && x.upper == block.upper; });
      if (other)
        pairs.emplace_back((static_cast<double>(moments_[block.upper]) - moments_[block.lower]) * (1 + random_.next()),
                           &block, other);
    }
    std::ranges::sort(pairs, std::greater<>());
    pairs.resize(std::min<size_t>(std::max(allowed, 0), (pairs.size() + 3) / 4));
    for (const auto& [length, block, other] : pairs) {
      if (!block->is_absorbed && !other->is_absorbed) absorb(*block, *other, block->size), --allowed;
    }
    return !pairs.empty();
  }

  static constexpr size_t kMostStacked = 5;

  Random& random_;
  Budget& budget_;
  bool is_bold_ = false;          // a filler may share its start or its end with another
  int64_t least_size_ = 0;        // of a filler, and of a link of a chain
  std::vector<int64_t> moments_;  // in order. While blocks are joined, their times are positions in this
  std::vector<Block> blocks_;
  ByTime starting_, ending_;
};

}  // namespace

std::vector<Block> join_into_blocks(const Problem& problem, int64_t capacity, Random& random, Budget& budget) {
  // Within that capacity, no sum of sizes overflows.
  if (capacity > kTooHigh / 4 / problem.count() || !std::ranges::all_of(problem.items, is_rectangle)) return {};
  return Joiner(problem, random, budget).join(capacity);
}

}  // namespace tx::packing
