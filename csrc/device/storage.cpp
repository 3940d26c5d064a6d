#include "device/storage.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "device/tape.h"
#include "support/error.h"

namespace tx::device {
namespace {

// No CPU maps addresses this high, so code that reads one faults instead of reading something else.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 62;
constexpr int kRowBits = 38;
constexpr size_t kMaxRows = size_t{1} << (62 - kRowBits);

struct Table {
  std::mutex mutex;  // torch may free a tensor on any thread, without the GIL
  std::vector<Storage*> rows;
  std::vector<size_t> free_rows;
};

// Never destroyed, as tensors may outlive static objects.
Table& table = *new Table;
// A forked child must not find the mutex held.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { table.mutex.lock(); }, [] { table.mutex.unlock(); }, [] { table.mutex.unlock(); });

static_assert(std::size(dlpack::kDataTypes) == kDTypeCount);

struct OwningTensor : dlpack::ManagedTensor {
  StoragePtr storage;
  Ints shape;
  Ints strides;
};

}  // namespace

std::shared_ptr<Storage> Storage::create(Value value, Ints strides) {
  if (value.type().bytes() >> kRowBits) throw RuleError("a tensor on the device must be smaller than 256 GiB");
  auto storage = std::make_shared<Storage>();
  storage->value_ = std::move(value);
  storage->strides = std::move(strides);
  const std::lock_guard lock(table.mutex);
  if (table.free_rows.empty()) {
    TX_ASSERT(table.rows.size() < kMaxRows, "too many tensors on the device");
    table.free_rows.push_back(table.rows.size());
    table.rows.push_back(nullptr);
  }
  storage->row_ = table.free_rows.back();
  table.free_rows.pop_back();
  table.rows[storage->row_] = storage.get();
  return storage;
}

Storage::~Storage() {
  const std::lock_guard lock(table.mutex);
  if (row_ >= table.rows.size() || table.rows[row_] != this) return;
  table.rows[row_] = nullptr;
  table.free_rows.push_back(row_);
}

uintptr_t Storage::address() const { return kFirstAddress + (row_ << kRowBits); }

std::shared_ptr<Storage> Storage::find(uintptr_t address) {
  const size_t row = (address - kFirstAddress) >> kRowBits;
  const std::lock_guard lock(table.mutex);
  return row < table.rows.size() && table.rows[row] ? table.rows[row]->weak_from_this().lock() : nullptr;
}

std::vector<std::shared_ptr<Storage>> Storage::pending() {
  std::vector<std::shared_ptr<Storage>> storages;
  {
    const std::lock_guard lock(table.mutex);
    for (Storage* storage : table.rows) {
      if (storage) storages.push_back(storage->weak_from_this().lock());
    }
  }
  std::erase_if(storages, [](const StoragePtr& storage) {
    return !storage || storage->failure || storage->is_stand_in_ || storage->is_computed();
  });
  return storages;
}

const Value& Storage::value() {
  if (is_expanding && !is_stand_in_) throw RuleError("an op reads a tensor that is not among its operands");
  if (slot_ != kNoSlot) flush_tape();
  return value_;
}

dlpack::ManagedTensor* tensor_over(StoragePtr storage, Ints shape, Ints strides) {
  auto* owner = new OwningTensor{{.major_version = 1}, std::move(storage), std::move(shape), std::move(strides)};
  owner->deleter = [](dlpack::ManagedTensor* self) { delete static_cast<OwningTensor*>(self); };
  owner->tensor = {.data = reinterpret_cast<void*>(owner->storage->address()),
                   .device_type = dlpack::kExtensionDevice,
                   .rank = static_cast<int32_t>(owner->shape.size()),
                   .dtype = dlpack::kDataTypes[static_cast<int>(owner->storage->type().dtype)],
                   .shape = owner->shape.data(),
                   .strides = owner->strides.data()};
  return owner;
}

dlpack::ManagedTensor* tensor_over(StoragePtr storage) {
  const Shape& shape = storage->type().shape;
  return tensor_over(storage, shape, storage->strides.empty() ? Ints(dense_strides(shape)) : storage->strides);
}

}  // namespace tx::device
