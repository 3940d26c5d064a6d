#include "runtime/moves.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>

#include "layout/description.h"
#include "layout/parts.h"
#include "runtime/arena.h"

namespace tx::runtime {
namespace {

constexpr int64_t kBytesPerThread = 256 << 10;
constexpr int64_t kMoveCyclesPerThread = 20000;
constexpr int64_t kMaxKeptLocalBytes = 16 << 20;
// A core has about this much in flight. It stalls on a longer run of prefetches, which then gains nothing.
constexpr int64_t kPrefetchBytes = 2 << 10;
constexpr int64_t kUncachedStreamElements = 4 << 20;

struct Ledger {
  std::atomic<uint64_t> count, source, destination, bytes;
} ledger;

// Runs `work(begin, end)` over [0, count). The first exception reaches the caller.
template <class Work>
void in_parallel(Team& team, int64_t count, int64_t threads, const Work& work) {
  struct Job {
    const Work& work;
    std::once_flag has_failed;
    std::exception_ptr failure;
  } job{work};
  void* const slots[] = {&job};
  const KernelFunction run = [](void* const* pointers, int64_t begin, int64_t end) {
    Job& shared = *static_cast<Job*>(pointers[0]);
    try {
      shared.work(begin, end);
    } catch (...) {
      std::call_once(shared.has_failed, [&] { shared.failure = std::current_exception(); });
    }
  };
  team.share(run, slots, count, static_cast<int>(std::min(threads, count)));
  if (job.failure) std::rethrow_exception(job.failure);
}

// The calling thread's local memory. It stays from run to run, and so in that core's cache.
class LocalMemory {
 public:
  explicit LocalMemory(int64_t bytes) {
    if (capacity_ >= bytes) return;
    capacity_ = 0;
    memory_.reset(static_cast<char*>(std::aligned_alloc(kPageBytes, round_up(bytes, kPageBytes))));
    if (!memory_) throw std::bad_alloc();
    capacity_ = bytes;
  }

  ~LocalMemory() {
    if (capacity_ <= kMaxKeptLocalBytes) return;
    memory_.reset();
    capacity_ = 0;
  }

  char* base() const { return memory_.get(); }

 private:
  static inline thread_local std::unique_ptr<char, void (*)(void*)> memory_{nullptr, std::free};
  static inline thread_local int64_t capacity_ = 0;
};

// The transfers of one piece. Before they are made, their sources can be prefetched a little at a time.
class PendingTransfers {
 public:
  void add(const char* source, char* destination, int64_t bytes) {
    copies_.push_back({source, destination, bytes});
    bytes_ += bytes;
  }

  int64_t bytes() const { return bytes_; }

  void prefetch(int64_t bytes) {
    for (; bytes > 0 && next_ < copies_.size(); bytes -= kLineBytes) {
      __builtin_prefetch(copies_[next_].source + offset_, 0, 2);
      if ((offset_ += kLineBytes) >= copies_[next_].bytes) ++next_, offset_ = 0;
    }
  }

  void make() {
    for (const Copy& copy : copies_) std::memcpy(copy.destination, copy.source, copy.bytes);
    copies_.clear();
    bytes_ = offset_ = next_ = 0;
  }

 private:
  static constexpr int64_t kLineBytes = 64;

  struct Copy {
    const char* source;
    char* destination;
    int64_t bytes;
  };

  std::vector<Copy> copies_;
  int64_t bytes_ = 0;
  size_t next_ = 0;     // the first that has not been prefetched whole
  int64_t offset_ = 0;  // within it
};

class StreamRun {
 public:
  StreamRun(void* const* buffers, const int64_t* description, Services* services) : services_(services) {
    layout::DescriptionReader in(description);
    for (int64_t count = in.number(); count > 0; --count) {
      inputs_.push_back({in.stream(), static_cast<const char*>(*buffers++) + in.number(), in.number()});
      local_bytes_ = std::max(local_bytes_, inputs_.back().storage_offset + inputs_.back().stream.storage_bytes());
    }
    parts_.emplace(inputs_[0].stream, in.number());
    is_serial_ = in.number();
    for (int64_t count = parts_->variants(); count > 0; --count) {
      variants_.push_back(
          {reinterpret_cast<KernelFunction>(buffers[0]), buffers + 1, in.number(), in.number(), in.list()});
      buffers += 1 + variants_.back().roles.size();
    }
  }

  void run(Team& team, int threads) {
    const layout::Stream& stream = inputs_[0].stream;
    const Variant& first = variants_[0];
    // With fewer cores than threads, the threads do better to divide the work on each piece.
    if (is_serial_ || (stream.groups() < threads && first.shards > stream.groups() &&
                       first.cycles / kMoveCyclesPerThread > stream.groups())) {
      return run_groups(0, stream.groups(), &team, threads);
    }
    const int64_t pieces = stream.geometry().collapsed().total() / stream.slot_type().elements() + 1;
    const double worth = static_cast<double>(pieces) * first.cycles / kMoveCyclesPerThread + 1;
    in_parallel(team, stream.groups(), static_cast<int64_t>(std::min<double>(threads, worth)),
                [&](int64_t begin, int64_t end) { run_groups(begin, end, nullptr, 1); });
  }

 private:
  struct Input {
    layout::Stream stream;
    const char* source;
    int64_t storage_offset;
  };

  struct Variant {
    KernelFunction function;
    void* const* slots;
    int64_t shards, cycles;
    Ints roles;
  };

  struct Stopped {};

  void run_groups(int64_t begin, int64_t end, Team* team, int64_t threads) const {
    const LocalMemory local(local_bytes_);
    TransferTotals totals{};
    std::vector<void*> slots;
    PendingTransfers pending;
    const auto compute = [&](const layout::Piece& piece) {
      parts_->for_each(piece, [&](int64_t number, const Ints& position) {
        const Variant& variant = variants_[number];
        slots.assign(variant.slots, variant.slots + variant.roles.size());
        for (size_t k = 0; k < slots.size(); ++k) {
          const int64_t role = variant.roles[k];
          if (role == kPositionSlot) slots[k] = const_cast<int64_t*>(position.data());
          if (role >= 0) slots[k] = local.base() + inputs_[role].storage_offset + piece.slot_offset;
        }
        if (!team || threads == 1) return run_overlapped(variant, slots.data(), pending);
        team->share(variant.function, slots.data(), variant.shards,
                    static_cast<int>(std::min({threads, variant.shards, variant.cycles / kMoveCyclesPerThread})));
      });
    };
    std::optional<layout::Piece> fetched;
    const auto consume = [&](const layout::Piece& piece) {
      if (services_->poll(services_)) throw Stopped{};
      for (const Input& input : inputs_) list_transfers(input, piece, local.base(), pending, totals);
      if (fetched) compute(*fetched);
      pending.make();
      fetched = piece;
    };
    try {
      for (int64_t group = begin; group < end; ++group) inputs_[0].stream.for_each_piece(group, consume);
      if (fetched) compute(*fetched);
    } catch (const Stopped&) {
      // The run already holds the reason.
    }
    ledger.count += totals.count;
    ledger.source += totals.source;
    ledger.destination += totals.destination;
    ledger.bytes += totals.bytes;
  }

  // Prefetches the next piece between the kernel's shards, if those are small enough.
  void run_overlapped(const Variant& variant, void* const* slots, PendingTransfers& next) const {
    const bool is_uncached = inputs_[0].stream.geometry().collapsed().total() >= kUncachedStreamElements;
    const int64_t shards = is_uncached && next.bytes() ? variant.shards * kPrefetchBytes / next.bytes() : 0;
    if (shards == 0) return variant.function(slots, 0, variant.shards);
    for (int64_t first = 0; first < variant.shards; first += shards) {
      next.prefetch(kPrefetchBytes);
      variant.function(slots, first, std::min(first + shards, variant.shards));
    }
  }

  static void list_transfers(const Input& input, const layout::Piece& piece, char* local, PendingTransfers& pending,
                             TransferTotals& totals) {
    input.stream.for_each_transfer(piece, [&](const layout::Transfer& transfer) {
      pending.add(input.source + transfer.source, local + input.storage_offset + transfer.destination, transfer.bytes);
      totals = {totals.count + 1, totals.source + transfer.source, totals.destination + transfer.destination,
                totals.bytes + transfer.bytes};
    });
  }

  Services* const services_;
  std::vector<Input> inputs_;
  std::optional<layout::Parts> parts_;
  std::vector<Variant> variants_;
  int64_t local_bytes_ = 0;
  bool is_serial_;
};

int64_t threads_for(const layout::Tiling& tiling, int threads) {
  return std::min<int64_t>(threads, tiling.bytes() / kBytesPerThread);
}

}  // namespace

void tile(const layout::Tiling& tiling, const void* plain, void* stored, Team& team, int threads) {
  tiling.fill_padding(stored);
  in_parallel(team, tiling.parts(), threads_for(tiling, threads),
              [&](int64_t begin, int64_t end) { tiling.tile(plain, stored, begin, end); });
}

void untile(const layout::Tiling& tiling, const void* stored, void* plain, Team& team, int threads) {
  in_parallel(team, tiling.parts(), threads_for(tiling, threads),
              [&](int64_t begin, int64_t end) { tiling.untile(stored, plain, begin, end); });
}

void run_tile(void* const* buffers, const int64_t* description, Team& team, int threads) {
  layout::DescriptionReader in(description);
  const layout::Tiling tiling{in.type(), in.list()};
  prefer_huge_pages(buffers[0], tiling.bytes());
  tile(tiling, static_cast<const char*>(buffers[1]) + in.number(), buffers[0], team, threads);
}

void run_stream(void* const* buffers, const int64_t* description, Team& team, int threads, Services* services) {
  StreamRun(buffers, description, services).run(team, threads);
}

TransferTotals transfer_totals() { return {ledger.count, ledger.source, ledger.destination, ledger.bytes}; }

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const int64_t skipped = -reinterpret_cast<uintptr_t>(memory) % kHugePageBytes;
  const int64_t length = (bytes - skipped) / kHugePageBytes * kHugePageBytes;
  if (length > 0) madvise(static_cast<char*>(memory) + skipped, length, MADV_HUGEPAGE);
#endif
}

}  // namespace tx::runtime
