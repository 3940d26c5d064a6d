#pragma once

#include <cstddef>

#include "codegen/llvm_writer.h"
#include "runtime/abi.h"
#include "support/error.h"

namespace tx::codegen {

inline std::string load_pointer(FunctionWriter& out, const std::string& table, int64_t position) {
  return out.assign("load ptr, ptr " + out.assign(str("getelementptr ptr, ptr ", table, ", i64 ", position)));
}

// `member` is the service's offset in runtime::Services. The function must have %services, and the label `failed`,
// where it goes if the service fails.
inline void call_service(FunctionWriter& out, size_t member, const std::string& arguments) {
  const std::string function = load_pointer(out, "%services", static_cast<int64_t>(member / sizeof(void*)));
  const std::string status = out.assign(str("call i32 ", function, "(ptr %services", arguments, ")"));
  const std::string next = out.fresh("served");
  out.branch(out.assign("icmp eq i32 " + status + ", 0"), next, "failed", /*false_is_rare=*/true);
  out.label(next);
}

// Ends the run unless the flag holds. `detail` writes the int64 that is reported, and is off the hot path.
template <class Detail>
void require(FunctionWriter& out, const std::string& flag, int64_t handler, Detail detail) {
  const std::string holds = out.fresh("holds"), broken = out.fresh("broken");
  out.branch(flag, holds, broken, /*false_is_rare=*/true);
  out.label(broken);
  call_service(out, offsetof(runtime::Services, fail), str(", i64 ", handler, ", i64 ", detail()));
  out.jump("failed");
  out.label(holds);
}

}  // namespace tx::codegen
