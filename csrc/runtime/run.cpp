#include "runtime/run.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <exception>
#include <mutex>
#include <thread>

#include "ir/cost_model.h"
#include "runtime/arena.h"
#include "runtime/aten.h"
#include "runtime/deferred_launches.h"
#include "runtime/fft.h"
#include "runtime/guards.h"
#include "runtime/heap.h"
#include "runtime/moves.h"
#include "runtime/ordering.h"
#include "runtime/sparse_product.h"
#include "runtime/thread_pool.h"
#include "support/error.h"

namespace tx::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// Looking for Ctrl-C takes the GIL, which another thread may hold for milliseconds.
constexpr auto kInterruptInterval = std::chrono::milliseconds(50);
constexpr int64_t kArenaGuardId = -3;

struct Run : Services {
  Host& host;
  Team team;
  Heap heap;
  const std::thread::id caller = std::this_thread::get_id();
  // Of the failures in one kernel, that in the lowest shard counts, as it would come first on one thread.
  std::atomic<int64_t> failed_shard = INT64_MAX;
  std::mutex failure_lock;
  std::exception_ptr failure;
  Clock::time_point last_interrupt_check;
  Guards guards;
  DeferredLaunches deferred;
  int threads = 0;

  int thread_count() { return threads ? threads : threads = aten_thread_count(); }
  bool has_failed() const { return failed_shard.load(std::memory_order_relaxed) != INT64_MAX; }

  // Called while an exception is handled.
  void note_failure(int64_t shard) {
    const std::lock_guard lock(failure_lock);
    if (shard < failed_shard) failure = std::current_exception(), failed_shard = shard;
  }
};

// Carried to the caller's thread, where the host is told.
struct FailedCheck {
  int64_t handler, detail;
};

// No exception may unwind through generated code.
template <class Action>
int guarded(Services* services, Action action) noexcept {
  Run& run = *static_cast<Run*>(services);
  try {
    action(run);
    return 0;
  } catch (const FailedCheck&) {
    run.note_failure(current_shard());
  } catch (...) {
    run.note_failure(-1);
  }
  return 1;
}

void look_for_interrupts(Run& run, Clock::time_point now) {
  if (run.last_interrupt_check == Clock::time_point()) run.last_interrupt_check = now;
  if (now - run.last_interrupt_check < kInterruptInterval) return;
  run.host.check_interrupts();
  run.last_interrupt_check = Clock::now();
}

int share(Services* services, KernelFunction kernel, void* const* slots, int64_t count, int64_t cycles) {
  guarded(services, [&](Run& run) {
    const int threads = cost::threads_worth(cycles, count, run.thread_count());
    if (cycles >= cost::kSurelySharedCycles) return run.team.share(kernel, slots, count, threads);
    run.team.share_if_faster(kernel, slots, count, threads);
  });
  return static_cast<Run*>(services)->has_failed();
}

int defer(Services* services, KernelFunction kernel, void* const* slots, int64_t count, const int64_t* deferral) {
  guarded(services, [&](Run& run) {
    if (!kernel || run.deferred.add(kernel, slots, count, *reinterpret_cast<const Deferral*>(deferral)))
      run.deferred.run(run.team, run.thread_count());
  });
  return static_cast<Run*>(services)->has_failed();
}

int poll(Services* services) {
  if (static_cast<Run*>(services)->failed_shard.load(std::memory_order_relaxed) <= current_shard()) return 1;
  return guarded(services, [](Run& run) {
    if (std::this_thread::get_id() != run.caller) return;
    const Clock::time_point now = Clock::now();
    run.team.end_lap(now);
    look_for_interrupts(run, now);
  });
}

int fail(Services* services, int64_t handler, int64_t detail) {
  return guarded(services, [&](Run&) { throw FailedCheck{handler, detail}; });
}

int call(Services* services, int64_t handler, void* const* buffers, int64_t count) {
  return guarded(services, [&](Run& run) {
    run.team.rest();
    run.host.call(handler, {buffers, static_cast<size_t>(count)});
  });
}

int multiply(Services* services, void* const* buffers, const int64_t* description) {
  return guarded(services, [&](Run& run) {
    run.team.rest();
    aten_multiply(buffers, description);
  });
}

int call_aten(Services* services, void* const* buffers, const int64_t* description) {
  return guarded(services, [&](Run& run) {
    const KernelCall call = read_kernel_call(buffers, description);
    if (call.name == kFft) return run_fft(call, run.team, run.thread_count());
    if (call.name == kSparseProduct) return run_sparse_product(call, run.team, run.thread_count());
    run.team.rest();
    aten_call(call);
  });
}

int tile_buffer(Services* services, void* const* buffers, const int64_t* description) {
  return guarded(services, [&](Run& run) { run_tile(buffers, description, run.team, run.thread_count()); });
}

int stream(Services* services, void* const* buffers, const int64_t* description) {
  guarded(services, [&](Run& run) { run_stream(buffers, description, run.team, run.thread_count(), services); });
  return static_cast<Run*>(services)->has_failed();
}

int order(Services* services, const void* keys, int64_t* positions, int64_t dtype, int64_t rows, int64_t length,
          int64_t count, int64_t is_falling) {
  return guarded(
      services, [&](Run&) { order_rows(keys, static_cast<DType>(dtype), rows, length, is_falling, count, positions); });
}

int undo_rotation(Services*, void** table, int64_t count, int64_t carries, int64_t bytes) {
  void** const now = table;
  void* const* originals = table + count;
  for (int64_t k = 0; k < carries; ++k) {
    if (now[k] == originals[k]) continue;
    void** const occupant = std::find(now, now + count, originals[k]);
    char *const from = static_cast<char*>(now[k]), *const to = static_cast<char*>(originals[k]);
    if (occupant < now + carries) {
      std::swap_ranges(from, from + bytes, to);
    } else {
      std::memcpy(to, from, bytes);
    }
    std::swap(*occupant, now[k]);
  }
  return 0;
}

int allocate(Services* services, void** memory, int64_t elements, int64_t element_bytes) {
  return guarded(services, [&](Run& run) { *memory = run.heap.allocate(elements, element_bytes); });
}

int release(Services* services, void* memory) {
  return guarded(services, [&](Run& run) { run.heap.release(memory); });
}

int inspect(Services* services, void* arena, const void* buffers, int64_t count, int64_t moment) {
  return guarded(services, [&](Run& run) {
    run.guards.inspect(arena, static_cast<const GuardedBuffer*>(buffers), count, moment);
  });
}

}  // namespace

void run(Entry entry, void* const* pointers, int64_t arena_bytes, bool checks_memory, Host& host) {
  const int64_t guard_bytes = checks_memory ? kGuardBytes : 0;
  const Arena arena(arena_bytes + 2 * guard_bytes);
  void* const memory = static_cast<char*>(arena.memory()) + guard_bytes;
  if (checks_memory) lay_guards(memory, arena_bytes, kArenaGuardId);
  Run run{{share, defer, poll, fail, call, multiply, order, undo_rotation, allocate, release, call_aten, tile_buffer,
           stream, inspect},
          host,
          Team(entry),
          Heap(checks_memory)};
  run.team.while_waiting = [&] { guarded(&run, [](Run& waiting) { look_for_interrupts(waiting, Clock::now()); }); };
  const bool has_failed = entry(pointers, memory, &run) != 0;
  const char* const side = checks_memory ? broken_guard(memory, arena_bytes, kArenaGuardId) : nullptr;
  TX_ASSERT(!side, "a write ", side, " the arena was found");
  if (!has_failed) return;
  TX_ASSERT(run.failure, "a program failed without a reason");
  try {
    std::rethrow_exception(run.failure);
  } catch (const FailedCheck& check) {
    host.report_failed_check(check.handler, check.detail);
  }
  TX_ASSERT(false, "a failed check raised nothing");
}

}  // namespace tx::runtime
