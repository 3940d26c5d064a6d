#include "runtime/invocation.h"

#include "support/error.h"

namespace tx::runtime {

Invocation::Invocation(Entry entry, int64_t arena_bytes, const Values& parameters, bool checks_memory)
    : entry_(entry), arena_bytes_(arena_bytes), checks_memory_(checks_memory) {
  for (const Value& leaf : parameters) {
    scalars_.push_back(leaf.node->payload ? std::nullopt
                                          : std::optional(stored_form(leaf.node->attributes.number, leaf.dtype())));
  }
}

void Invocation::run(const std::vector<uintptr_t>& addresses, Host& host) const {
  std::vector<void*> pointers;
  pointers.reserve(scalars_.size() + addresses.size());
  size_t next = 0;
  for (const std::optional<uint64_t>& scalar : scalars_) {
    TX_ASSERT(scalar || next < addresses.size(), "too few addresses");
    pointers.push_back(scalar ? const_cast<uint64_t*>(&*scalar) : reinterpret_cast<void*>(addresses[next++]));
  }
  while (next < addresses.size()) pointers.push_back(reinterpret_cast<void*>(addresses[next++]));
  runtime::run(entry_, pointers.data(), arena_bytes_, checks_memory_, host);
}

}  // namespace tx::runtime
