#include "device/storage.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "support/error.h"

namespace tx::device {
namespace {

// No CPU maps addresses this high, so code that reads one faults instead of reading something else.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 62;
constexpr int kSlotBits = 38;
constexpr size_t kMaxSlots = size_t{1} << (62 - kSlotBits);
// Several training steps of a large model, and about a second of compiling.
constexpr int64_t kMaxPendingNodes = 50000;

struct Table {
  std::mutex mutex;  // torch may free a tensor on any thread, without the GIL
  std::vector<Storage*> slots;
  std::vector<size_t> free_slots;
};

// Never destroyed, as tensors may outlive static objects.
Table& table = *new Table;
// A forked child must not find the mutex held.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { table.mutex.lock(); }, [] { table.mutex.unlock(); }, [] { table.mutex.unlock(); });
std::atomic<int64_t> nodes_after_sync = 0;

}  // namespace

std::shared_ptr<Storage> Storage::create(Value value, Ints strides) {
  if (value.type().bytes() >> kSlotBits) throw RuleError("a tensor on the device must be smaller than 256 GiB");
  auto storage = std::make_shared<Storage>();
  storage->value = std::move(value);
  storage->strides = std::move(strides);
  const std::lock_guard lock(table.mutex);
  if (table.free_slots.empty()) {
    TX_ASSERT(table.slots.size() < kMaxSlots, "too many tensors on the device");
    table.free_slots.push_back(table.slots.size());
    table.slots.push_back(nullptr);
  }
  storage->slot_ = table.free_slots.back();
  table.free_slots.pop_back();
  table.slots[storage->slot_] = storage.get();
  return storage;
}

Storage::~Storage() {
  const std::lock_guard lock(table.mutex);
  if (slot_ >= table.slots.size() || table.slots[slot_] != this) return;
  table.slots[slot_] = nullptr;
  table.free_slots.push_back(slot_);
}

uintptr_t Storage::address() const { return kFirstAddress + (slot_ << kSlotBits); }

std::shared_ptr<Storage> Storage::find(uintptr_t address) {
  const size_t slot = (address - kFirstAddress) >> kSlotBits;
  const std::lock_guard lock(table.mutex);
  return slot < table.slots.size() && table.slots[slot] ? table.slots[slot]->weak_from_this().lock() : nullptr;
}

std::vector<std::shared_ptr<Storage>> Storage::pending() {
  std::vector<std::shared_ptr<Storage>> storages;
  {
    const std::lock_guard lock(table.mutex);
    for (Storage* storage : table.slots) {
      if (storage) storages.push_back(storage->weak_from_this().lock());
    }
  }
  std::erase_if(storages,
                [](const auto& storage) { return !storage || storage->failure || storage->value.op() == Op::Data; });
  std::ranges::sort(storages, {},
                    [](const auto& storage) { return std::pair{storage->value.node->stamp, storage->value.index}; });
  return storages;
}

bool is_sync_due() { return live_nodes() - nodes_after_sync > kMaxPendingNodes; }

void note_sync() { nodes_after_sync = live_nodes(); }

}  // namespace tx::device
