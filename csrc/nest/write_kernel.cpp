#include "nest/write_kernel.h"

#include <algorithm>

#include "ir/type_rules.h"
#include "kernel/kernel_builder.h"
#include "nest/frame.h"
#include "nest/printer.h"
#include "nest/search.h"
#include "nest/vectorise.h"

namespace tx::nest {
namespace {

using kernel::BufferId;
using kernel::Code;
using kernel::Index;
using kernel::Instruction;
using kernel::Reg;

// A parallel loop was asked for, so it is taken to be worth every thread.
constexpr int64_t kAssumedCycles = int64_t{1} << 30;
// More than any heap has, and exact as a double.
constexpr double kTooManyElements = 0x1p52;

class KernelWriter {
 public:
  KernelWriter(const Surroundings& around, std::vector<std::string>& failures)
      : around_(around), frame_(around.placed), failures_(failures) {
    const Exprs& sizes = around.placed.nest->sizes;
    for (size_t k = 0; k < sizes.size(); ++k) integers_[sizes[k]] = Index::of(from_frame(frame_.position_of_size(k)));
    for (const auto& [variable, buffer] : around.counters) integers_[variable] = Index::of(load(buffer, DType::Int64));
  }

  void write_outermost(const Statement& statement) {
    std::set<TensorPtr> used;
    for_each_load(statement, [&](const Formula& load, const Loops&) { used.insert(load.tensor); });
    for_each_statement(statement, [&](const Statement& inner, const Loops&) {
      if (const auto* store = std::get_if<Store>(&inner)) used.insert(store->tensor);
    });
    for (const Window& window : around_.windows) {
      if (used.contains(window.tensor)) write(window);
    }
    steps_taken_ = builder_.variable(builder_.constant(0));
    write(Block{statement});
    if (const auto* loop = std::get_if<For>(&statement); loop && loop->reduction) {
      store(around_.totals.at(loop->reduction->total), totals_.at(loop->reduction->total));
    }
  }

  Reg integer(const Expr& expr) { return in_register(index_of(expr)); }
  Reg less(Reg left, Reg right) { return builder_.apply(Op::Lt, {left, right}, DType::Bool); }
  void store(BufferId buffer, Reg scalar) { builder_.store(slot_of(buffer), {}, {}, scalar); }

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

  WrittenKernel finish() {
    kernel::Kernel kernel = builder_.finish();
    kernel.slots = static_cast<int>(buffers_.size());
    kernel.calls_services = calls_services_;
    if (is_shared_) kernel.shards_slot = slot_of(around_.frame);
    kernel.cycles = kAssumedCycles;
    return {std::move(kernel), std::move(buffers_)};
  }

 private:
  // Where the elements of a tensor are.
  struct View {
    BufferId buffer;
    Index start;
    kernel::Indices origin, extents;
  };

  int slot_of(BufferId buffer) {
    if (std::ranges::count(buffers_, buffer) == 0) buffers_.push_back(buffer);
    return static_cast<int>(std::ranges::find(buffers_, buffer) - buffers_.begin());
  }

  Reg load(BufferId buffer, DType dtype, int64_t position = 0) {
    return builder_.load(slot_of(buffer), dtype, {position}, {});
  }
  Reg from_frame(int64_t position) { return load(around_.frame, DType::Int64, position); }
  Reg in_register(const Index& index) { return builder_.value_of(index, lanes_); }
  Reg convert(Reg value, DType dtype) {
    return builder_.at(value).dtype == dtype ? value : builder_.apply(Op::Convert, {value}, dtype);
  }

  void call_service(Instruction instruction) {
    builder_.ordered(std::move(instruction));
    calls_services_ = true;
  }

  void require_within(Reg value, Reg begin, std::optional<Reg> end, std::string failure) {
    Reg holds = builder_.apply(Op::Le, {begin, value}, DType::Bool);
    if (end) holds = builder_.apply(Op::And, holds, less(value, *end));
    if (std::ranges::count(failures_, failure) == 0) failures_.push_back(failure);
    call_service({.code = Code::Require,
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
      const Reg is_negative = less(operands[0], builder_.constant(0));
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
    for (size_t dim = 0; dim < atom.operands.size(); ++dim) write(Check{atom.tensor, dim, atom.operands[dim]});
    const Reg value = convert(load(atom.tensor, atom.operands), DType::Int64);
    require_within(value, builder_.constant(-kDataLimit), builder_.constant(kDataLimit + 1),
                   str("An element of ", atom.name, " is used as an index or a size, but lies beyond 2**31: it is "));
    return value;
  }

  const View& view_of(const TensorPtr& tensor) {
    if (!views_.contains(tensor)) {
      View& whole = views_[tensor];
      whole.buffer = around_.own_memory.at(tensor);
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
    return builder_.load(slot_of(view.buffer), tensor->dtype, address_in(view, indices), {lanes_, lanes_},
                         kernel::kNone, /*fresh=*/true);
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
      case FormulaKind::Total:
        return totals_.contains(part) ? totals_.at(part) : load(around_.totals.at(part), part->dtype);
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
        call_service({.code = Code::Free, .slot = slot_of(around_.own_memory.at(allocate->tensor))});
      }
    }
  }

  void write(const Allocate& allocate) {
    if (!allocate.is_on_heap) return;
    call_service({.code = Code::Allocate,
                  .dtype = allocate.tensor->dtype,
                  .operands = {heap_size(allocate)},
                  .slot = slot_of(around_.own_memory.at(allocate.tensor))});
  }

  void write(const Window& window) {
    const std::vector<PlacedBuffer>& buffers = around_.placed.buffers;
    const auto buffer = std::ranges::find(buffers, window.tensor, &PlacedBuffer::tensor);
    View view{buffer->is_on_heap ? around_.own_memory.at(window.tensor) : around_.arena};
    if (!buffer->is_on_heap) view.start = Index::of(from_frame(frame_.position_of_buffer(buffer - buffers.begin())));
    if (!buffer->is_on_heap && buffer->is_per_thread) {
      // Calls that run at the same time start at different shards.
      const Index stride = divided(from_frame(Frame::kThreadStride), size_of(window.tensor->dtype));
      view.start = view.start + times(stride, Index::of(builder_.shard_begin()));
    }
    for (const Expr& first : window.origin) view.origin.push_back(index_of(first));
    for (const Expr& extent : window.extents) view.extents.push_back(index_of(extent));
    views_[window.tensor] = std::move(view);
  }

  void write(const Store& store) {
    const Reg value = compute(store.value);
    const View& view = view_of(store.tensor);
    builder_.store(slot_of(view.buffer), address_in(view, store.indices), {lanes_, lanes_}, value);
  }

  void write(const Check& check) {
    const std::optional<Expr>& extent = check.tensor->shape[check.dim];
    require_within(integer(check.index), builder_.constant(0), extent ? std::optional(integer(*extent)) : std::nullopt,
                   str("Dimension ", check.dim, " of ", check.tensor->name, ": ", type_text(*check.tensor),
                       " is read out of range: ", text_of(check.index), " is "));
  }

  void write(const For& loop) {
    Index first = index_of(loop.loop.begin);
    Index steps = index_of(loop.loop.end) + first * -1;
    steps = Index::of(builder_.apply(Op::Max, in_register(steps), builder_.constant(0)));
    if (loop.is_parallel) {
      is_shared_ = true;
      const Index begin = steps_before(builder_.shard_begin(), steps);
      steps = steps_before(builder_.shard_end(), steps) + begin * -1;
      first = first + begin;
    }
    const int lanes = lanes_ > 1 ? 1 : lanes_for(loop, around_.target);
    std::optional<Reg> total;
    if (lanes > 1) {
      const Index vectors = divided(in_register(steps), lanes);
      lanes_ = lanes;
      total = write_steps(loop, first + Index{.per_lane = 1}, lanes, vectors, total);
      lanes_ = 1;
      if (total) total = builder_.across(loop.reduction->combiner, *total);
      first = first + vectors * lanes;
      steps = steps + vectors * -lanes;
    }
    total = write_steps(loop, first, 1, steps, total);
    if (total) totals_[loop.reduction->total] = convert(*total, loop.reduction->total->dtype);
  }

  // The first `steps % threads` shards have one step more than the others.
  Index steps_before(Reg shard, const Index& steps) {
    const Reg threads = from_frame(Frame::kThreads), count = in_register(steps);
    return Index::of(builder_.apply(Op::Mul, builder_.apply(Op::Div, count, threads), shard)) +
           Index::of(builder_.apply(Op::Min, builder_.apply(Op::Rem, count, threads), shard));
  }

  // Returns the total of a reduction, which goes on from `total_so_far`.
  std::optional<Reg> write_steps(const For& loop, const Index& first, int stride, const Index& steps,
                                 std::optional<Reg> total_so_far) {
    const std::optional<Reduction>& reduction = loop.reduction;
    Reg total = kernel::kNone;
    if (reduction) {
      // A long sum in float32 would stop growing.
      const bool widens = reduction->combiner == Op::Add && reduction->total->dtype == DType::Float32;
      const DType dtype = widens ? DType::Float64 : reduction->total->dtype;
      const Reg identity = builder_.constant(identity_of(reduction->combiner, dtype), dtype);
      total = builder_.variable(builder_.splat(total_so_far.value_or(identity), lanes_));
    }
    const bool has_inner_loop =
        std::ranges::any_of(loop.body, [](const Statement& inner) { return std::holds_alternative<For>(inner); });
    builder_.loop(builder_.constant(0), in_register(steps), INT64_MAX, [&](Reg counter) {
      integers_[loop.loop.variable] = first + Index::of(counter) * stride;
      if (has_inner_loop) call_service({.code = Code::Poll, .operands = {steps_taken_}});
      write(loop.body, [&] {
        if (!reduction) return;
        const Reg term = convert(compute(reduction->term), builder_.at(total).dtype);
        builder_.write(total, builder_.apply(reduction->combiner, builder_.read(total), term));
      });
    });
    return reduction ? std::optional(builder_.read(total)) : std::nullopt;
  }

  const Surroundings& around_;
  const Frame frame_;
  std::vector<std::string>& failures_;
  kernel::KernelBuilder builder_;
  std::vector<BufferId> buffers_;
  bool calls_services_ = false;
  std::map<Expr, Index> integers_;
  std::map<TensorPtr, View> views_;
  std::map<FormulaPtr, Reg> totals_;
  Reg steps_taken_ = kernel::kNone;
  int lanes_ = 1;
  bool is_shared_ = false;
};

}  // namespace

WrittenKernel write_statement(const Statement& statement, const Surroundings& around,
                              std::vector<std::string>& failures) {
  KernelWriter writer(around, failures);
  writer.write_outermost(statement);
  return writer.finish();
}

WrittenKernel write_integer(BufferId result, const Expr& value, const Surroundings& around,
                            std::vector<std::string>& failures) {
  KernelWriter writer(around, failures);
  writer.store(result, writer.integer(value));
  return writer.finish();
}

WrittenKernel write_loop_test(BufferId result, const Loop& loop, const Surroundings& around,
                              std::vector<std::string>& failures) {
  KernelWriter writer(around, failures);
  const Reg end = writer.integer(loop.end);
  writer.store(result, writer.less(writer.integer(loop.variable), end));
  return writer.finish();
}

WrittenKernel write_heap_size(BufferId result, const Allocate& allocate, const Surroundings& around,
                              std::vector<std::string>& failures) {
  KernelWriter writer(around, failures);
  writer.store(result, writer.heap_size(allocate));
  return writer.finish();
}

}  // namespace tx::nest
