// Writes the statements that move data between layouts: tiling, and the kernels that pull a stream.
#pragma once

#include "layout/ops.h"
#include "layout/parts.h"
#include "lower/piecewise.h"
#include "lower/program_writer.h"

namespace tx::loop {

class LayoutWriter {
 public:
  LayoutWriter(ProgramWriter& writer, ValueMap<Place>& places, bool is_in_loop)
      : writer_(writer), places_(places), is_in_loop_(is_in_loop) {}
  LayoutWriter(const LayoutWriter&) = delete;
  ~LayoutWriter();

  // ProgramWriter::launch for a nest that may read streams.
  void launch(const Nest& nest);
  void write_raw(const Value& raw, BufferId buffer);
  void write_reducing_stream(const Value& stream, BufferId buffer);

 private:
  // Where the results of a reduction's parts are joined.
  struct Totals {
    Place place;
    DType dtype;
    Op combiner;
    Ints shard_strides;  // by grid axis: how far apart the totals of its shards lie, or 0
    bool is_serial = false;
  };

  Place lend(const Value& value, Place place);
  Place temporary(const Type& type);
  Value scalar_at(BufferId position, int64_t offset);
  void fill(const Place& place, const Type& type, Op combiner);

  layout::StoredAt locate(const Value& value, bool must_be_strided);
  StreamInput input_of(const Value& stream);
  Value slot_of(const StreamInput& input, const layout::Stream& stream);

  Place assemble(const Value& stream, DType dtype);
  void launch_by_pieces(const Nest& nest, const Values& pulls, const LoopDims& dims, StreamedLaunch launch);
  Totals totals_for(const Nest& nest, const layout::Stream& stream, const layout::Parts& parts, const LoopDims& dims);
  void finish_totals(const Nest& nest, const Totals& totals, const layout::Stream& stream);

  ProgramWriter& writer_;
  ValueMap<Place>& places_;
  const bool is_in_loop_;
  Builder builder_;
  Values lent_;  // have places only for the statements written here
};

}  // namespace tx::loop
