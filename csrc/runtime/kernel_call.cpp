#include "runtime/kernel_call.h"

namespace tx::runtime {

KernelCall read_kernel_call(void* const* buffers, const int64_t* description) {
  const auto number = [&] { return *description++; };
  const auto list = [&] {
    const std::span<const int64_t> items(description + 1, *description);
    description += items.size() + 1;
    return items;
  };
  const std::span<const int64_t> name = list();
  KernelCall call{{name.begin(), name.end()}, *buffers++, static_cast<DType>(number()), number(), number(), list()};
  call.arguments.resize(number());
  for (KernelArgument& argument : call.arguments) {
    argument = {static_cast<AtenArgument::Kind>(number()), list()};
    if (argument.kind != AtenArgument::Kind::Tensor) continue;
    argument = {argument.kind, argument.numbers.subspan(1), static_cast<DType>(argument.numbers[0]), *buffers++};
  }
  return call;
}

}  // namespace tx::runtime
