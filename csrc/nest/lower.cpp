#include "nest/lower.h"

#include <algorithm>

#include "ir/type_rules.h"
#include "loop/builder.h"
#include "loop/passes.h"
#include "nest/frame.h"
#include "nest/printer.h"
#include "nest/search.h"
#include "nest/vectorise.h"

namespace tx::nest {
namespace {

using loop::BufferId;
using loop::Code;
using loop::Index;
using loop::Reg;
using loop::Space;

// An innermost loop has no more steps than a tensor has elements, so only those around it look for Ctrl-C.
constexpr int64_t kAssumedSteps = 1024;
// More than any heap has, and exact as a double.
constexpr double kTooManyElements = 0x1p52;

class NestLowering {
 public:
  NestLowering(const PlacedNest& placed, const Target& target) : placed_(placed), target_(target), frame_(placed) {}

  LoweredNest run() {
    frame_buffer_ = add_buffer(Space::Caller, DType::Int64);
    arena_ = add_buffer(Space::Arena, DType::UInt8);
    int64_t pointer = 0;
    for (const auto* tensors : {&placed_.nest->inputs, &placed_.nest->outputs}) {
      for (const TensorPtr& tensor : *tensors)
        own_memory_[tensor] = add_buffer(Space::Caller, tensor->dtype, ++pointer);
    }
    for (const PlacedBuffer& buffer : placed_.buffers) {
      if (buffer.is_on_heap) own_memory_[buffer.tensor] = add_buffer(Space::Heap, buffer.tensor->dtype);
    }
    const Exprs& sizes = placed_.nest->sizes;
    for (size_t k = 0; k < sizes.size(); ++k) integers_[sizes[k]] = Index::of(from_frame(frame_.position_of_size(k)));
    write(placed_.nest->body);
    program_.entry = builder_.finish();
    loop::optimise(program_);
    return {std::move(program_), std::move(failures_)};
  }

 private:
  // Only the frame knows its shape.
  BufferId add_buffer(Space space, DType dtype, int64_t offset = 0) {
    program_.buffers.push_back({.space = space, .type = {dtype}, .offset = offset, .is_sized = false});
    return static_cast<BufferId>(program_.buffers.size()) - 1;
  }

  Reg integer(const Expr& expr) { return in_register(index_of(expr)); }

  // In floating point, where a product of extents that come from data cannot wrap.
  Reg heap_size(const Allocate& allocate) {
    const auto real = [&](double value) { return builder_.constant(bits_of(value, DType::Float64), DType::Float64); };
    Reg elements = real(1);
    for (const Expr& extent : allocate.extents) {
      elements = builder_.apply(Op::Mul, elements, convert(integer(extent), DType::Float64));
      elements = builder_.apply(Op::Min, elements, real(kTooManyElements));
    }
    return convert(elements, DType::Int64);
  }

  // Where the elements of a tensor are.
  struct View {
    BufferId buffer;
    Index start;
    loop::Indices origin, extents;
  };

  Reg from_frame(int64_t position) { return builder_.load(frame_buffer_, DType::Int64, {position}, {}); }
  Reg in_register(const Index& index) { return builder_.value_of(index); }
  Reg convert(Reg value, DType dtype) {
    return builder_.at(value).dtype == dtype ? value : builder_.apply(Op::Convert, {value}, dtype);
  }

  void require_within(Reg value, Reg begin, std::optional<Reg> end, std::string failure) {
    Reg holds = builder_.apply(Op::Le, {begin, value}, DType::Bool);
    if (end) holds = builder_.apply(Op::And, holds, builder_.less(value, *end));
    if (std::ranges::count(failures_, failure) == 0) failures_.push_back(failure);
    builder_.ordered({.code = Code::Require,
                      .operands = {holds, value},
                      .number = std::ranges::find(failures_, failure) - failures_.begin()});
  }

  Index times(const Index& left, const Index& right) {
    const auto is_constant = [](const Index& index) { return index.terms.empty() && index.per_lane == 0; };
    if (is_constant(left)) return right * left.constant;
    if (is_constant(right)) return left * right.constant;
    return Index::of(builder_.apply(Op::Mul, in_register(left), in_register(right)));
  }

  Index index_of(const Expr& expr) {
    Index sum{expr.constant};
    for (const Term& term : expr.terms) {
      Index product{term.coefficient};
      for (const AtomPtr& factor : term.factors) product = times(product, index_of(factor));
      sum = sum + product;
    }
    return sum;
  }

  Index index_of(const AtomPtr& atom) {
    if (atom->kind == AtomKind::Element) return Index::of(element(*atom));
    if (atom->operands.empty()) return integers_.at(Expr(atom));
    std::vector<Reg> operands;
    for (const Expr& operand : atom->operands) operands.push_back(integer(operand));
    if (atom->kind == AtomKind::Select) {
      const Reg is_negative = builder_.less(operands[0], builder_.constant(0));
      return Index::of(builder_.apply(Op::Select, {is_negative, operands[2], operands[1]}, DType::Int64));
    }
    if (atom->kind == AtomKind::Quotient || atom->kind == AtomKind::Remainder) {
      const Index whole = divided(operands[0], atom->number);
      return atom->kind == AtomKind::Quotient ? whole : Index::of(operands[0]) + whole * -atom->number;
    }
    Reg best = operands[0];
    for (size_t k = 1; k < operands.size(); ++k) {
      best = builder_.apply(atom->kind == AtomKind::Max ? Op::Max : Op::Min, best, operands[k]);
    }
    return Index::of(best);
  }

  // Rounded down. Complementing a negative dividend before and after makes division toward zero do that.
  Index divided(Reg dividend, int64_t divisor) {
    const Reg sign = builder_.apply(Op::ShiftRight, dividend, builder_.constant(63));
    const Reg toward_zero =
        builder_.apply(Op::Div, builder_.apply(Op::Xor, dividend, sign), builder_.constant(divisor));
    return Index::of(builder_.apply(Op::Xor, toward_zero, sign));
  }

  Reg element(const Atom& atom) {
    for (size_t dim = 0; dim < atom.operands.size(); ++dim) write(Check{tensor_of(atom), dim, atom.operands[dim]});
    const Reg value = convert(load(tensor_of(atom), atom.operands), DType::Int64);
    require_within(value, builder_.constant(-kDataLimit), builder_.constant(kDataLimit + 1),
                   str("An element of ", atom.name, " is used as an index or a size, but lies beyond 2**31: it is "));
    return value;
  }

  const View& view_of(const TensorPtr& tensor) {
    if (!views_.contains(tensor)) {
      View& whole = views_[tensor];
      whole.buffer = own_memory_.at(tensor);
      whole.origin.resize(tensor->shape.size());
      for (const std::optional<Expr>& extent : tensor->shape) whole.extents.push_back(index_of(*extent));
    }
    return views_.at(tensor);
  }

  Index address_in(const View& view, const Exprs& indices) {
    Index address = view.start, stride{1};
    for (size_t dim = indices.size(); dim-- > 0;) {
      address = address + times(index_of(indices[dim]) + view.origin[dim] * -1, stride);
      if (dim > 0) stride = times(stride, view.extents[dim]);
    }
    return address;
  }

  // It stays where it is written: before a loop that may be empty, it could be out of range.
  Reg load(const TensorPtr& tensor, const Exprs& indices) {
    const View& view = view_of(tensor);
    return builder_.load(view.buffer, tensor->dtype, address_in(view, indices), {}, loop::kNone, /*fresh=*/true);
  }

  Reg compute(const FormulaPtr& formula) {
    std::map<FormulaPtr, Reg> results;
    for_each_part(formula, [&](const FormulaPtr& part) {
      std::vector<Reg> operands;
      for (const FormulaPtr& operand : part->operands) operands.push_back(results.at(operand));
      results[part] = compute(part, std::move(operands));
    });
    return results.at(formula);
  }

  Reg compute(const FormulaPtr& part, std::vector<Reg> operands) {
    switch (part->kind) {
      case FormulaKind::Constant: return builder_.constant(part->bits, part->dtype);
      case FormulaKind::Index: return integer(part->indices[0]);
      case FormulaKind::Load: return load(part->tensor, part->indices);
      case FormulaKind::Total: return totals_.at(part);
      default: return builder_.apply(part->op, std::move(operands), part->dtype);
    }
  }

  // `at_end` runs while what the block has allocated is still there.
  void write(const Block& block, const std::function<void()>& at_end = [] {}) {
    for (const Statement& statement : block) {
      std::visit([&](const auto& part) { write(part); }, static_cast<const Statement::variant&>(statement));
    }
    at_end();
    for (const Statement& statement : block) {
      const auto* allocate = std::get_if<Allocate>(&statement);
      if (allocate && allocate->is_on_heap) {
        builder_.ordered({.code = Code::Free, .slot = own_memory_.at(allocate->tensor)});
      }
    }
  }

  void write(const Allocate& allocate) {
    if (!allocate.is_on_heap) return;
    builder_.ordered({.code = Code::Allocate,
                      .dtype = allocate.tensor->dtype,
                      .operands = {heap_size(allocate)},
                      .slot = own_memory_.at(allocate.tensor)});
  }

  void write(const Window& window) {
    const std::vector<PlacedBuffer>& buffers = placed_.buffers;
    const auto buffer = std::ranges::find(buffers, window.tensor, &PlacedBuffer::tensor);
    View view{buffer->is_on_heap ? own_memory_.at(window.tensor) : arena_};
    if (!buffer->is_on_heap) view.start = Index::of(from_frame(frame_.position_of_buffer(buffer - buffers.begin())));
    if (!buffer->is_on_heap && buffer->is_per_thread) {
      const Index stride = divided(from_frame(Frame::kThreadStride), size_of(window.tensor->dtype));
      view.start = view.start + times(stride, Index::of(thread_));
    }
    for (const Expr& first : window.origin) view.origin.push_back(index_of(first));
    for (const Expr& extent : window.extents) view.extents.push_back(index_of(extent));
    views_[window.tensor] = std::move(view);
  }

  void write(const Store& store) {
    const Reg value = compute(store.value);
    const View& view = view_of(store.tensor);
    builder_.store(view.buffer, address_in(view, store.indices), {}, value);
  }

  void write(const Check& check) {
    const std::optional<Expr>& extent = check.tensor->shape[check.dim];
    require_within(integer(check.index), builder_.constant(0), extent ? std::optional(integer(*extent)) : std::nullopt,
                   str("Dimension ", check.dim, " of ", check.tensor->name, ": ", type_text(*check.tensor),
                       " is read out of range: ", text_of(check.index), " is "));
  }

  void write(const For& loop) {
    const Index first = index_of(loop.loop.begin);
    const Reg steps = builder_.apply(Op::Max, in_register(index_of(loop.loop.end) + first * -1), builder_.constant(0));
    if (!loop.is_parallel) return write_steps(loop, first, builder_.constant(0), steps);
    const Reg threads = from_frame(Frame::kThreads);
    builder_.loop(builder_.constant(0), threads, loop::Loop{.sharing = loop::Sharing::Always}, [&](Reg thread) {
      thread_ = thread;
      const Reg next = builder_.apply(Op::Add, thread, builder_.constant(1));
      write_steps(loop, first, steps_before(thread, steps), steps_before(next, steps));
    });
  }

  // The first `steps % threads` threads have one step more than the others.
  Reg steps_before(Reg thread, Reg steps) {
    const Reg threads = from_frame(Frame::kThreads);
    return builder_.apply(Op::Add, builder_.apply(Op::Mul, builder_.apply(Op::Div, steps, threads), thread),
                          builder_.apply(Op::Min, builder_.apply(Op::Rem, steps, threads), thread));
  }

  void write_steps(const For& loop, const Index& first, Reg begin, Reg end) {
    const std::optional<Reduction>& reduction = loop.reduction;
    Reg total = loop::kNone;
    if (reduction) {
      // A long sum in float32 would stop growing.
      const bool widens = reduction->combiner == Op::Add && reduction->total->dtype == DType::Float32;
      const DType dtype = widens ? DType::Float64 : reduction->total->dtype;
      total = builder_.variable(builder_.constant(identity_of(reduction->combiner, dtype), dtype));
    }
    const bool has_inner_loop =
        std::ranges::any_of(loop.body, [](const Statement& inner) { return std::holds_alternative<For>(inner); });
    const loop::Loop plan{.most_steps = has_inner_loop ? 0 : kAssumedSteps,
                          .lanes = lanes_for(loop, target_),
                          .combiner = reduction ? reduction->combiner : Op::Copy};
    const std::map<TensorPtr, View> outer_views = views_;
    builder_.loop(begin, end, plan, [&](Reg counter) {
      integers_[loop.loop.variable] = first + Index::of(counter);
      write(loop.body, [&] {
        if (!reduction) return;
        const Reg term = convert(compute(reduction->term), builder_.at(total).dtype);
        builder_.write(total, builder_.apply(reduction->combiner, builder_.read(total), term));
      });
    });
    views_ = outer_views;
    if (reduction) totals_[reduction->total] = convert(builder_.read(total), reduction->total->dtype);
  }

  const PlacedNest& placed_;
  const Target& target_;
  const Frame frame_;
  loop::Program program_;
  loop::FunctionBuilder builder_;
  std::vector<std::string> failures_;
  BufferId frame_buffer_ = 0, arena_ = 0;
  std::map<TensorPtr, BufferId> own_memory_;  // of inputs, outputs and buffers on the heap
  std::map<Expr, Index> integers_;
  std::map<TensorPtr, View> views_;
  std::map<FormulaPtr, Reg> totals_;
  Reg thread_ = loop::kNone;
};

}  // namespace

LoweredNest lower(const PlacedNest& placed, const Target& target) { return NestLowering(placed, target).run(); }

}  // namespace tx::nest
