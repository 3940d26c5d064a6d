#include "runtime/sparse_product.h"

#include <algorithm>

#include "ir/cost_model.h"

namespace tx::runtime {
namespace {

constexpr int64_t kShardTerms = 2048;

template <class Number>
struct Product {
  const int32_t *starts, *columns;
  const Number *values, *dense;
  Number* result;
  int64_t rows, width, shards;

  // Shards have about the same number of rows plus entries, however those are spread.
  int64_t first_row(int64_t shard) const {
    if (shard == shards) return rows;
    const int64_t work = (starts[rows] + rows) * shard / shards;
    return std::partition_point(starts, starts + rows,
                                [&](const int32_t& start) { return start + (&start - starts) < work; }) -
           starts;
  }

  void times_vector(int64_t begin, int64_t end) const {
    for (int64_t row = begin, entry = starts[begin]; row < end; ++row) {
      // Two sums, as one addition would wait for the other.
      Number even = 0, odd = 0;
      const int64_t stop = starts[row + 1];
      for (; entry + 1 < stop; entry += 2) {
        even += values[entry] * dense[columns[entry]];
        odd += values[entry + 1] * dense[columns[entry + 1]];
      }
      if (entry < stop) even += values[entry] * dense[columns[entry]], ++entry;
      result[row] = even + odd;
    }
  }

  void times_matrix(int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      Number* __restrict sums = result + row * width;
      std::fill_n(sums, width, Number{0});
      for (int64_t entry = starts[row]; entry < starts[row + 1]; ++entry) {
        const Number factor = values[entry], *terms = dense + columns[entry] * width;
        for (int64_t k = 0; k < width; ++k) sums[k] += factor * terms[k];
      }
    }
  }

  static void run_shards(void* const* slots, int64_t begin, int64_t end) {
    const Product product = *static_cast<const Product*>(slots[0]);
    const int64_t first = product.first_row(begin), last = product.first_row(end);
    product.width == 1 ? product.times_vector(first, last) : product.times_matrix(first, last);
  }
};

template <class Number>
void multiply(const KernelCall& call, Team& team, int threads) {
  const std::vector<KernelArgument>& operands = call.arguments;
  const int64_t rows = operands[0].numbers[0] - 1, width = operands[3].numbers[1];
  const int64_t terms = (operands[2].numbers[0] + rows) * width;
  Product<Number> product{static_cast<const int32_t*>(operands[0].memory),
                          static_cast<const int32_t*>(operands[1].memory),
                          static_cast<const Number*>(operands[2].memory),
                          static_cast<const Number*>(operands[3].memory),
                          static_cast<Number*>(call.result),
                          rows,
                          width,
                          std::min(rows, ceil_div(terms, kShardTerms))};
  void* const slot = &product;
  team.share(Product<Number>::run_shards, &slot, product.shards,
             cost::threads_worth(2 * terms, product.shards, threads));
}

}  // namespace

void run_sparse_product(const KernelCall& call, Team& team, int threads) {
  (call.dtype == DType::Float32 ? multiply<float> : multiply<double>)(call, team, threads);
}

}  // namespace tx::runtime
