// Chooses the order of dimensions in memory for what a loop computes. Rows of three fill a fifth of a vector, so an
// n x 3 value is kept as three rows of n. Kernels follow whatever strides they are given.
#pragma once

#include "ir/graph.h"

namespace tx::loop {

class StorageOrder {
 public:
  explicit StorageOrder(const Computation& computation);

  // For a node's result, or for a loop's argument. The elements have no gaps between them.
  Sizes strides_of(const Value& value) const;
  // Whether a loop that reads it at every step does better to copy it into the other order first.
  bool is_worth_copying_to_soa(const Value& value) const;

 private:
  void choose(const Region& region, bool is_in_loop);

  ValueSet must_be_dense_, read_in_parts_, soa_;
};

// Structure of arrays: the longest dimension is innermost.
Sizes soa_strides(const Shape& shape);

// Whether two values whose shapes differ at most in unit dimensions have each element in the same place.
bool lie_alike(const Shape& shape, const Sizes& strides, const Shape& other_shape, const Sizes& other_strides);

}  // namespace tx::loop
