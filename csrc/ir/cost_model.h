// What things cost on a CPU, and every limit that follows from it. No result depends on any of them.
//
// The figures are those of a recent x86 core. They need to be right only within a factor of two.
#pragma once

#include <algorithm>

#include "ir/op_table.h"
#include "ir/type.h"

namespace tx::cost {

// The machine.
inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kFirstCacheBytes = 32 << 10;
inline constexpr int64_t kSecondCacheBytes = 1 << 20;
inline constexpr int64_t kThirdCacheBytes = 8 << 20;  // one core's share
inline constexpr int kInstructionsPerCycle = 2;       // on vectors. On scalars it is twice that.
inline constexpr int kLatency = 4;                    // cycles, of a load or a dependent float op
inline constexpr double kStridedCycles = 0.75;        // for each lane of an access whose elements are apart
inline constexpr double kGatheredCycles = 1.5;        // the same under a mask, or by an index that is data
inline constexpr int64_t kCallCycles = 10;            // to start a kernel
inline constexpr int64_t kServiceCycles = 100;        // to call the runtime
inline constexpr int64_t kCyclesPerThread = 3000;     // what waking a core and moving data to it takes
inline int threads_worth(int64_t cycles, int64_t shards, int threads) {
  return static_cast<int>(std::min<int64_t>({threads, shards, cycles / kCyclesPerThread}));
}

// Whether it is computed for one lane after another.
inline bool is_per_lane(Op op, DType dtype) {
  return kind_of(op) == OpKind::Costly && (op == Op::Rem || op == Op::Pow || op == Op::Atan2 || !is_float(dtype));
}
inline constexpr int kCostlyInstructions = 20;
// Of an elementwise op, for one vector or one lane.
inline int instructions_of(Op op, DType dtype) {
  if (kind_of(op) != OpKind::Costly) return 1;
  return is_float(dtype) && (op == Op::Div || op == Op::Sqrt) ? 8 : kCostlyInstructions;
}
inline int latency_of(Op op, DType dtype) {
  return kind_of(op) == OpKind::Costly ? 2 * instructions_of(op, dtype) : is_float(dtype) ? kLatency : 1;
}

// Threads.
inline constexpr int64_t kParallelCycles = 2 * kCyclesPerThread;
// Work that threads share well by itself, so that neither timing it nor sharing a loop around it pays.
inline constexpr int64_t kSurelySharedCycles = 1 << 20;
inline constexpr int64_t kCyclesBetweenPolls = 1 << 20;
// From this size on, handing half of a buffer to another core and back takes longer than waking that core.
inline constexpr int64_t kResidentBytes = kFirstCacheBytes;
// A reduction is split if it has work for each of its parts, and one register tile could hold all its results.
inline constexpr int64_t kReductionParts = 16;
inline constexpr int64_t kManyTerms = kReductionParts * 6144;
inline constexpr int64_t kFewResults = 128;

// Kernels of a stencil that run together. More would save little more of the traffic to memory.
inline constexpr int64_t kDeepestBlock = 16;

// Registers. Values up to this size can live there, and are copied rather than shared.
inline constexpr int64_t kSmallBytes = 4 * kLineBytes;
inline bool is_small(const Type& type) { return !type.shape.is_symbolic() && type.bytes() <= kSmallBytes; }
// Vectors in flight, which keep the units busy while each waits for its last result.
inline constexpr int kChains = kLatency;
// The most scalars that a lane of a loop may carry, and compute in a step, to be taken through all steps at once.
inline constexpr int64_t kLaneState = 64;
inline constexpr int64_t kLaneWork = 4096;
inline constexpr int64_t kAssumedSteps = 64;  // of a loop whose bounds nothing hints at

// Fusion. What computing a value in all its readers may add up to, before storing it is cheaper.
inline constexpr int kRecomputedInstructions = 2 * kLatency;

// Code size, which bounds LLVM's time, the evaluator's recursion and the stack.
inline constexpr int kMostFusedNodes = 200;
inline constexpr int64_t kShortBody = 16;  // instructions, of a scalar loop
inline constexpr int64_t kStraightVectors = 16;
inline constexpr int64_t kStraightTerms = 64;  // of a reduction: enough for an 8 by 8 product
inline constexpr int64_t kStraightInstructions = 400;
inline constexpr int64_t kMostInlinedInstructions = 50 * kStraightInstructions;
inline constexpr int64_t kMostInlinedFunctions = 48;  // such as exp, in one kernel
inline constexpr int64_t kMostStackBytes = kFirstCacheBytes;

// Storage order. Rows of up to half a vector are stored as columns, if those are some vectors long.
inline constexpr int64_t kShortRowBytes = kLineBytes / 2;
inline constexpr int64_t kLongColumn = 48;
inline constexpr int64_t kLargestCopy = 64 * kSecondCacheBytes;

// Factorisations. A matrix up to this order takes less time than calling ATen does.
inline constexpr int64_t kSmallOrder = 8;
inline constexpr int64_t kManyMatrices = 256;  // which repay compiling that code for one call

// Products. A tile in registers is enough while one side is thin or the whole product is small.
inline constexpr int64_t kThinExtent = 32;
inline constexpr int64_t kSmallProduct = 1 << 22;
// A dot product this long pays for summing across the lanes of a vector at its end.
inline constexpr int64_t kLongDot = 64;
// A kernel transposes a smaller matrix in less time than the tiling routine takes to start.
inline constexpr int64_t kCopiedBytes = kFirstCacheBytes / 8;
// Of a streamed product. A deeper panel adds to the result less often, and a shallower one would do little else.
inline constexpr int64_t kPanelsPerCore = 2;
inline constexpr int64_t kDeepestPanel = 512;
inline constexpr int64_t kShallowestPanel = 32;
inline constexpr int64_t kSmallResult = 8192;

}  // namespace tx::cost
