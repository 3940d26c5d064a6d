// The graph-to-graph passes. Each keeps the parameters, the meaning of the results and the order of effects.
#pragma once

#include "ir/graph.h"
#include "ir/target.h"

namespace tx {

// Replaces each composite by its lowering for this back end, or else by its decomposition. Marks of sharding are
// dropped unless the back end is "xla". A standalone program takes no lowering that needs ATen or the host. The other
// passes take only its result.
Computation resolve_composites(const Computation& computation, const std::string& backend, bool is_standalone = false);

// Merges equal nodes, folds views and identities, computes before broadcasting, and drops carries that
// never change or are never used. It changes no bit of any result.
Computation simplify(const Computation& computation);

// Moves what a loop's steps have in common out of the loop. Nothing leaves a branch of a cond.
Computation hoist_invariants(const Computation& computation);

// Writes out the LU and Cholesky factorisations of small matrices, and the solves with them, entry by entry. Each entry
// is a tensor over the batch. The pivots and the status are LAPACK's.
Computation inline_factorisations(const Computation& computation, bool is_standalone);
// Whether that does so for this node in a standalone program, which has no other way.
bool is_inlined_if_standalone(const Node& node);

// Writes Cholesky's factor and triangular solves of any order as loops over rows.
Computation write_out_solves(const Computation& computation);

// Gathers a convolution's windows, and multiplies them with its weight. Integers have no other way.
Computation expand_convolutions(const Computation& computation, bool of_floats);

// Makes `xs[i] @ w` for many steps as one product, which reads `w` once for them all.
Computation multiply_ahead(const Computation& computation);

// Turns matrix products into sums of products, which become generated code, and lays out their right operand for it:
// packed into panels if it is invariant, and streamed through local memory if the product is large. The `dot`s that
// remain go to ATen.
Computation expand_products(const Computation& computation, const Target& target);

// Rewrites a view_layout to a to_layout where a loop reads all of it at every step, and only the view's layout can be
// read in whole vectors.
Computation materialise_views(const Computation& computation, const Target& target);

// Replaces the three layout ops by `raw`, `from_raw` and `pull`. Only a stream that reduces stays, and afterwards only
// parameters have a layout in their type.
Computation lower_layouts(const Computation& computation);

// Divides a long reduction with few results into a fixed number of parts, which threads can share.
Computation split_reductions(const Computation& computation);

// Joins a float add with a product that nothing else reads, unless its other term is a product too. Deciding this here,
// not in LLVM, gives a value the same bits in every kernel that computes it.
Computation fuse_multiply_adds(const Computation& computation);

// In a loop, `u[1:-1] = f(u[:-2], u[2:])` becomes a new `u` that has the old border. That is one pass over memory and a
// swap of pointers, where the update needs a temporary and a copy back.
Computation swap_stencil_buffers(const Computation& computation);

// `for k: for j: c[j] += ...` becomes `for j: for k:`, so that a packet of c stays in registers.
Computation interchange_loops(const Computation& computation);

// Puts a loop whose lanes are independent and small inside a loop over the lanes. That one then runs as vectors and on
// threads, and each packet takes all its steps in registers.
Computation move_batch_outside(const Computation& computation, const Target& target);

// Where a loop gathers or scatters by a long index that does not change, clamps that once and keeps it as int32.
// Hoisting would undo it.
Computation narrow_indices(const Computation& computation);

// Keeps the real and imaginary parts of what is computed apart, in loops too, so that only memory interleaves them.
Computation split_complex(const Computation& computation);

}  // namespace tx
