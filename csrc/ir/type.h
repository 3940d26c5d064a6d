// Element types and tensor types.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "support/size.h"

namespace tx {

// Those after Float64 are opaque: compiled code moves them, converts them or takes them apart.
enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float32,
  Float64,
  Float16,
  BFloat16,
  UInt16,
  UInt32,
  UInt64,
  Complex32,
  Complex64,
  Complex128,
  Float8E4M3,
  Float8E5M2,
};
inline constexpr int kDTypeCount = static_cast<int>(DType::Float8E5M2) + 1;

std::string_view name_of(DType dtype);  // torch's spelling
int size_of(DType dtype);
inline bool is_float(DType dtype) { return dtype == DType::Float32 || dtype == DType::Float64; }
inline bool is_integer(DType dtype) { return dtype >= DType::UInt8 && dtype <= DType::Int64; }
inline bool is_signed(DType dtype) { return dtype >= DType::Int8 && dtype <= DType::Int64; }
inline bool is_opaque(DType dtype) { return dtype > DType::Float64; }
inline bool is_complex(DType dtype) { return dtype == DType::Complex64 || dtype == DType::Complex128; }
inline DType part_of(DType complex) { return complex == DType::Complex64 ? DType::Float32 : DType::Float64; }
// torch converts a float to this integer, and wraps that into a narrower one.
inline DType converts_floats_through(DType dtype) {
  return dtype == DType::Int64 || dtype == DType::UInt8 ? DType::Int64 : DType::Int32;
}

// A scalar is held in 64 bits: an integer or bool as itself, a float of either width as a double's bits.
using Bits = int64_t;
Bits bits_of(double value, DType dtype);
double number_of(Bits bits, DType dtype);
std::string scalar_text(Bits bits, DType dtype);
// The scalar as memory holds it, in the low bytes of a word.
uint64_t stored_form(Bits bits, DType dtype);

// A dimension that is a formula is at least 1.
using Shape = Sizes;

int64_t product(const Ints& values);
template <std::same_as<Sizes> List>
Size product(const List& sizes) {
  Size result = 1;
  for (const Size& size : sizes) result *= size;
  return result;
}
bool contains(const Ints& values, int64_t value);
Ints count_up(int64_t count);  // 0, 1, ..., count - 1
Sizes dense_strides(const Shape& shape);
Shape without_unit_dims(const Shape& shape);
bool is_dense(const Shape& shape, const Sizes& strides);

struct Layout;
using LayoutPtr = std::shared_ptr<const Layout>;

struct Type {
  DType dtype = DType::Float32;
  Shape shape;
  LayoutPtr layout;  // null for a plain tensor

  int64_t rank() const { return std::ssize(shape); }
  Size elements() const { return product(shape); }
  Size bytes() const { return elements() * size_of(dtype); }
  int64_t usual_elements() const { return elements().usual(); }
  int64_t usual_bytes() const { return usual_elements() * size_of(dtype); }
  std::string text() const;
  // Every op takes operands in any layout, so that is left out.
  bool operator==(const Type& other) const { return dtype == other.dtype && shape == other.shape; }
};

inline int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
inline int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// Whether each dimension of `from` is a product of neighbouring dimensions of `to`. Only such a reshape can
// be read through without division.
bool only_splits(const Shape& from, const Shape& to);

}  // namespace tx
