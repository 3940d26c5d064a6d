// Makes the layout ops, verified, and reads them back.
#pragma once

#include <functional>

#include "ir/builder.h"
#include "layout/transfers.h"
#include "layout/verifier.h"

namespace tx::layout {

struct StreamRequest {
  Type storage;
  std::optional<Layout> view;
  std::optional<int64_t> multicast_axis, reduced_axis;  // a negative one counts from the back
};

// Settles the layout of a stream's pieces and the type of its result. It is yet to be verified.
Change stream_of(const Type& source, const StreamRequest& request);

// `combiner` is that of a stream that reduces.
Value emit(Builder& builder, const Value& source, const Change& change, Op combiner = Op::Copy);

// The value itself if it is stored in this layout, else a to_layout of it.
Value typed_as(Builder& builder, const Value& value, const Layout& layout);

// The elements that hold `value` in `layout`, flat.
Value emit_raw(Builder& builder, const Value& value, const Layout& layout);
// The tensor of this type, layout included, that the flat elements hold.
Value emit_from_raw(Builder& builder, const Value& raw, const Type& type);

// Where the elements of a value are, seen through the views before it.
struct StoredAt {
  Value base;
  Arrangement arrangement;
  int64_t offset = 0;  // in elements
};
// `strides_of` gives those of a value that is in memory. Nothing if the value must first be computed.
std::optional<StoredAt> locate(const Value& value, const std::function<std::optional<Ints>(const Value&)>& strides_of);

// How the compiled program will hold a recorded value.
Arrangement recorded_arrangement(const Value& value);
// The stream that a recorded stream_layout will run.
Stream planned_stream(const Value& stream);

bool has_layouts(const Computation& computation);
// Whether it holds a tensor in l1, or streams through it.
bool takes_local_memory(const Node& node);
// Such nodes among those that compute `values`, and the loops and branches around them.
Values in_local_memory(const Values& values);

// Whether it is a stream, or one but for views that keep every element.
bool is_streamed(const Value& value);

// A kernel that cannot take a stream piece by piece has it put together first, up to this size. It reads a larger one
// where it lies.
inline constexpr int64_t kMaxAssembledBytes = 16 << 20;

}  // namespace tx::layout
