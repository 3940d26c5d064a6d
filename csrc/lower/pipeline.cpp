#include "lower/pipeline.h"

#include "ir/printer.h"
#include "ir/verifier.h"
#include "kernel/printer.h"
#include "kernel/share_alike.h"
#include "layout/ops.h"
#include "lower/build_program.h"
#include "storage/guard_storage.h"
#include "storage/plan_storage.h"
#include "transforms/passes.h"

namespace tx {

kernel::Program compile_to_kernels(Computation computation, const Target& target, const StageLogger& log,
                                   const kernel::AllocationPolicy& policy) {
  const auto step = [&](const char* name, Computation result) {
    verify(result);
    if (log) log(name, print(result));
    computation = std::move(result);
  };

  step("resolve_composites", resolve_composites(computation, "native"));
  step("simplify", simplify(computation));
  // Products are laid out by whether their operands change in the loop, which hoisting reveals.
  step("hoist_invariants", hoist_invariants(computation));
  step("expand_products", expand_products(computation, target));
  if (layout::has_layouts(computation)) {
    step("materialise_views", materialise_views(computation, target));
    step("lower_layouts", lower_layouts(computation));
  }
  step("split_reductions", split_reductions(computation));
  // The packing that was just added leaves the loop, and is shared by products with the same operand.
  step("hoist_invariants", hoist_invariants(computation));
  step("simplify", simplify(computation));
  // Last, as it would hide a product that is invariant or shared.
  if (!target.is_exact) step("fuse_multiply_adds", fuse_multiply_adds(computation));

  kernel::Program program = kernel::build_program(computation, target, policy);
  kernel::share_alike(program);
  if (target.checks_memory) storage::guard_storage(program);
  storage::plan_storage(program, target.local_bytes);
  if (log) log("plan_storage", kernel::print(program));
  return program;
}

}  // namespace tx
