#include "ir/type.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <numeric>

#include "ir/layout.h"
#include "support/error.h"

namespace tx {
namespace {

struct DTypeInfo {
  std::string_view name;
  int size;
};

constexpr DTypeInfo kDTypes[kDTypeCount] = {
    {"bool", 1},    {"uint8", 1},     {"int8", 1},      {"int16", 2},       {"int32", 4},         {"int64", 8},
    {"float32", 4}, {"float64", 8},   {"float16", 2},   {"bfloat16", 2},    {"uint16", 2},        {"uint32", 4},
    {"uint64", 8},  {"complex32", 4}, {"complex64", 8}, {"complex128", 16}, {"float8_e4m3fn", 1}, {"float8_e5m2", 1},
};

}  // namespace

std::string_view name_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }

int size_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].size; }

Bits bits_of(double value, DType dtype) {
  if (!is_float(dtype)) return static_cast<Bits>(value);
  return std::bit_cast<Bits>(dtype == DType::Float32 ? double{static_cast<float>(value)} : value);
}

double number_of(Bits bits, DType dtype) {
  return is_float(dtype) ? std::bit_cast<double>(bits) : static_cast<double>(bits);
}

std::string scalar_text(Bits bits, DType dtype) {
  if (dtype == DType::Bool) return bits ? "true" : "false";
  if (!is_float(dtype)) return std::to_string(bits);
  char text[32];
  const double value = number_of(bits, dtype);
  const auto end = dtype == DType::Float32 ? std::to_chars(text, std::end(text), static_cast<float>(value))
                                           : std::to_chars(text, std::end(text), value);
  return {text, end.ptr};
}

uint64_t stored_form(Bits bits, DType dtype) {
  static_assert(std::endian::native == std::endian::little);
  if (dtype == DType::Float32) return std::bit_cast<uint32_t>(static_cast<float>(number_of(bits, dtype)));
  return static_cast<uint64_t>(bits);
}

int64_t product(const Ints& values) {
  return std::accumulate(values.begin(), values.end(), int64_t{1}, std::multiplies<>());
}

bool contains(const Ints& values, int64_t value) { return std::ranges::find(values, value) != values.end(); }

Ints count_up(int64_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

Sizes dense_strides(const Shape& shape) {
  Sizes strides(shape.size(), 1);
  for (int64_t dim = std::ssize(shape) - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * shape[dim];
  return strides;
}

Shape without_unit_dims(const Shape& shape) {
  Shape kept = shape;
  std::erase(kept, 1);
  return kept;
}

bool is_dense(const Shape& shape, const Sizes& strides) {
  if (product(shape) == 0) return true;
  const Sizes dense = dense_strides(shape);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] != 1 && strides[dim] != dense[dim]) return false;
  }
  return true;
}

std::string Type::text() const { return str(name_of(dtype), "[", join(shape), "]", layout ? layout->text() : ""); }

bool only_splits(const Shape& from, const Shape& to) {
  size_t next = 0;
  for (const Size& extent : from) {
    Size covered = 1;
    while (covered != extent && next < to.size()) covered *= to[next++];
    if (covered != extent) return false;
  }
  return true;
}

}  // namespace tx
