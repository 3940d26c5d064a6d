#include "runtime/invocation.h"

#include "runtime/arena.h"
#include "support/error.h"

namespace tx::runtime {
namespace {

// Beyond any memory, and far from overflow.
constexpr int64_t kMostArenaBytes = int64_t{1} << 60;

}  // namespace

Invocation::Invocation(Entry entry, int64_t arena_bytes, ArenaBytes measure, const Values& parameters,
                       bool checks_memory)
    : entry_(entry), arena_bytes_(arena_bytes), measure_(measure), checks_memory_(checks_memory) {
  for (const Value& leaf : parameters) {
    scalars_.push_back(leaf.node->payload ? std::nullopt
                       : is_size(leaf)    ? size_in(leaf)
                                          : std::optional<Size>(stored_form(leaf.as<attr::Data>().bits, leaf.dtype())));
  }
}

void Invocation::run(const std::vector<uintptr_t>& addresses, const Ints& symbols, Host& host) const {
  std::vector<void*> pointers;
  pointers.reserve(scalars_.size() + addresses.size() + 1);
  Ints values;
  values.reserve(scalars_.size());
  size_t next = 0;
  for (const std::optional<Size>& scalar : scalars_) {
    TX_ASSERT(scalar || next < addresses.size(), "too few addresses");
    pointers.push_back(scalar ? &values.emplace_back(scalar->at(symbols)) : reinterpret_cast<void*>(addresses[next++]));
  }
  while (next < addresses.size()) pointers.push_back(reinterpret_cast<void*>(addresses[next++]));
  pointers.push_back(const_cast<int64_t*>(symbols.data()));
  const int64_t bytes = measure_ ? measure_(symbols.data()) : arena_bytes_;
  if (bytes < 0 || bytes > kMostArenaBytes) throw OutOfMemory(bytes);
  runtime::run(entry_, pointers.data(), bytes, checks_memory_, host);
}

}  // namespace tx::runtime
