#include "support/affine.h"

#include <algorithm>
#include <numeric>

namespace tx {
namespace {

// A constraint beyond these is dropped, which only admits more. Within them, combining two cannot overflow.
constexpr int64_t kLargestFactor = 1 << 20;
constexpr int64_t kLargestConstant = int64_t{1} << 41;
constexpr size_t kMostConstraints = 200;

int64_t wrapping_sum(uint64_t left, uint64_t right) { return static_cast<int64_t>(left + right); }
int64_t wrapping_product(uint64_t left, uint64_t right) { return static_cast<int64_t>(left * right); }

// For each set of terms, the least constant, which is the tightest constraint.
using System = std::map<std::map<int, int64_t>, int64_t>;

// Returns false if the constraint can never hold.
bool add_to(System& system, Affine constraint) {
  if (constraint.terms.empty()) return constraint.constant >= 0;
  int64_t divisor = 0;
  for (const auto& [unknown, factor] : constraint.terms) {
    if (factor < -kLargestFactor || factor > kLargestFactor) return true;
    divisor = std::gcd(divisor, factor);
  }
  if (constraint.constant < -kLargestConstant || constraint.constant > kLargestConstant) return true;
  // The terms sum to a multiple of the divisor, so the constant can be rounded down to one.
  for (auto& [unknown, factor] : constraint.terms) factor /= divisor;
  const int64_t constant = constraint.constant / divisor - (constraint.constant % divisor < 0);
  int64_t& least = system.emplace(std::move(constraint.terms), constant).first->second;
  least = std::min(least, constant);
  return true;
}

// The one whose elimination makes the fewest new constraints.
int cheapest_unknown(const System& system) {
  std::map<int, std::pair<int, int>> bounds;
  for (const auto& [terms, constant] : system) {
    for (const auto& [unknown, factor] : terms) ++(factor > 0 ? bounds[unknown].first : bounds[unknown].second);
  }
  return std::ranges::min_element(bounds, {},
                                  [](const auto& entry) { return entry.second.first * entry.second.second; })
      ->first;
}

}  // namespace

int64_t Affine::factor_of(int unknown) const {
  const auto found = terms.find(unknown);
  return found == terms.end() ? 0 : found->second;
}

Affine Affine::operator+(const Affine& other) const {
  Affine sum{wrapping_sum(constant, other.constant), terms};
  for (const auto& [unknown, factor] : other.terms) {
    int64_t& total = sum.terms[unknown];
    if ((total = wrapping_sum(total, factor)) == 0) sum.terms.erase(unknown);
  }
  return sum;
}

Affine Affine::operator*(int64_t scale) const {
  Affine scaled{wrapping_product(constant, scale)};
  for (const auto& [unknown, factor] : terms) {
    if (const int64_t product = wrapping_product(factor, scale)) scaled.terms[unknown] = product;
  }
  return scaled;
}

// By Fourier-Motzkin elimination.
bool may_hold(Constraints constraints) {
  System system;
  for (Affine& constraint : constraints) {
    if (!add_to(system, std::move(constraint))) return false;
  }
  while (!system.empty() && system.size() <= kMostConstraints) {
    const int unknown = cheapest_unknown(system);
    Constraints below, above;
    std::erase_if(system, [&](const auto& entry) {
      const auto term = entry.first.find(unknown);
      if (term != entry.first.end()) (term->second > 0 ? below : above).push_back({entry.second, entry.first});
      return term != entry.first.end();
    });
    for (const Affine& lower : below) {
      for (const Affine& upper : above) {
        if (!add_to(system, lower * -upper.factor_of(unknown) + upper * lower.factor_of(unknown))) return false;
      }
    }
  }
  return true;
}

}  // namespace tx
