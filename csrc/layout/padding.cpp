#include "layout/padding.h"

#include "ir/type_rules.h"

namespace tx::layout {

Element padding_element(Padding pad, DType dtype) {
  if (pad == Padding::Undefined || pad == Padding::Zero) return {};
  const auto choose = [&](uint64_t one, uint64_t highest, uint64_t lowest) {
    return Element{pad == Padding::One ? one : pad == Padding::Infinity ? highest : lowest};
  };
  switch (dtype) {
    // A complex number starts with its real part.
    case DType::Complex32:
    case DType::Float16: return choose(0x3c00, 0x7c00, 0xfc00);
    case DType::Complex64: return padding_element(pad, DType::Float32);
    case DType::Complex128: return padding_element(pad, DType::Float64);
    case DType::BFloat16: return choose(0x3f80, 0x7f80, 0xff80);
    case DType::Float8E4M3: return choose(0x38, 0x7e, 0xfe);
    case DType::Float8E5M2: return choose(0x3c, 0x7c, 0xfc);
    case DType::UInt16:
    case DType::UInt32:
    case DType::UInt64: return choose(1, UINT64_MAX, 0);
    default:
      return choose(stored_form(bits_of(1, dtype), dtype), stored_form(identity_of(Op::Min, dtype), dtype),
                    stored_form(identity_of(Op::Max, dtype), dtype));
  }
}

}  // namespace tx::layout
