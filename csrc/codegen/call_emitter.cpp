#include "codegen/call_emitter.h"

#include <algorithm>

#include "codegen/services.h"
#include "ir/cost_model.h"
#include "loop/describe_moves.h"
#include "runtime/guards.h"

namespace tx::codegen {
namespace {

using namespace loop;
using runtime::Services;

// Each launch is its shards, its number of slots, and for each an offset in the arena or ~(position among the
// caller's).
constexpr char kLaunchAll[] = R"(
define internal void @launch_all(ptr %kernels, i64 %count, ptr %words, ptr %pointers, ptr %arena, ptr %table) noinline {
entry:
  br label %launch
launch:
  %k = phi i64 [0, %entry], [%next, %call]
  %head = phi ptr [%words, %entry], [%rest, %call]
  %shards = load i64, ptr %head
  %count_at = getelementptr i64, ptr %head, i64 1
  %slots = load i64, ptr %count_at
  %places = getelementptr i64, ptr %head, i64 2
  br label %slot
slot:
  %s = phi i64 [0, %launch], [%s_next, %slot]
  %place_at = getelementptr i64, ptr %places, i64 %s
  %place = load i64, ptr %place_at
  %is_callers = icmp slt i64 %place, 0
  %inverse = xor i64 %place, -1
  %position = select i1 %is_callers, i64 %inverse, i64 0
  %callers_at = getelementptr ptr, ptr %pointers, i64 %position
  %callers = load ptr, ptr %callers_at
  %own = getelementptr i8, ptr %arena, i64 %place
  %pointer = select i1 %is_callers, ptr %callers, ptr %own
  %to = getelementptr ptr, ptr %table, i64 %s
  store ptr %pointer, ptr %to
  %s_next = add i64 %s, 1
  %has_slot = icmp slt i64 %s_next, %slots
  br i1 %has_slot, label %slot, label %call
call:
  %kernel_at = getelementptr ptr, ptr %kernels, i64 %k
  %kernel = load ptr, ptr %kernel_at
  call void %kernel(ptr %table, i64 0, i64 %shards)
  %rest = getelementptr i64, ptr %places, i64 %slots
  %next = add i64 %k, 1
  %has_launch = icmp slt i64 %next, %count
  br i1 %has_launch, label %launch, label %done
done:
  ret void
}
)";

}  // namespace

CallEmitter::CallEmitter(FunctionWriter& out, SizeTable& sizes, const Program& program, const Function& function)
    : out_(out),
      sizes_(sizes),
      program_(program),
      function_(function),
      pointers_(&function == &program.entry ? program.buffers.size() : function.slots + function.locals.size()) {
  // LLVM would look at all the uses of a variable each time that it rewrites one, which is quadratic.
  if (&function == &program.entry || function.is_outlined)
    out_.line("%outgoing = " + opaque("ptr", "%outgoing_memory")), table_size_ = 1;
}

void CallEmitter::finish() {
  if (table_size_) out_.allocate(str("[", table_size_, " x ptr]"), 64, "%outgoing_memory");
}

// Made anew at each use, since a function with thousands of live pointers is slow to compile.
std::string CallEmitter::pointer(Slot slot) {
  if (!pointers_[slot].empty()) return pointers_[slot];
  const Buffer& buffer = program_.buffers[slot];
  if (buffer.space == Space::Caller) return load_pointer(out_, "%pointers", buffer.offset);
  if (buffer.space == Space::Local) return "null";
  return out_.assign(str("getelementptr i8, ptr %arena, i64 ", sizes_.value_of(out_, buffer.offset)));
}

std::vector<std::string> CallEmitter::pointers(const std::vector<BufferId>& buffers) {
  std::vector<std::string> names;
  for (const BufferId buffer : buffers) names.push_back(pointer(buffer));
  return names;
}

void CallEmitter::fill_table(const std::vector<std::string>& names) {
  table_size_ = std::max(table_size_, names.size());
  for (size_t k = 0; k < names.size(); ++k) {
    out_.line("store ptr " + names[k] + ", ptr " + out_.assign(str("getelementptr ptr, ptr %outgoing, i64 ", k)));
  }
}

int64_t CallEmitter::emit(const Call& call, const std::vector<Operand>& operands) {
  int64_t cycles = 0;
  match(
      call, [&](const Launch& launch) { cycles = emit(launch, operands); },
      [&](const auto& other) { cycles = emit(other); });
  return cycles;
}

int64_t CallEmitter::emit(const Launch& launch, const std::vector<Operand>& operands) {
  const Function& kernel = program_.kernels[launch.kernel];
  const std::string name = str("@kernel", launch.kernel),
                    shards = operands.empty() ? str(kernel.shards) : operands[0].name;
  std::vector<std::string> table = pointers(launch.buffers);
  if (kernel.is_outlined) table.push_back("%services");
  if (takes_sizes(program_, kernel)) table.push_back("%sizes");
  fill_table(table);
  for (size_t k = 2; k < operands.size(); ++k) {
    out_.line("store " + operands[k].typed() + ", ptr " +
              out_.assign(str("getelementptr ptr, ptr %outgoing, i64 ", table.size() + k - 2)));
  }
  table_size_ = std::max(table_size_, table.size() + operands.size());
  const std::string direct = str("call void ", name, "(ptr %outgoing, i64 0, i64 ", shards, ")");
  if (const auto& deferral = launch.deferral) {
    const int64_t size = std::ssize(table) + std::max<int64_t>(std::ssize(operands) - 2, 0);
    const Ints words = {size,          deferral->first_row, deferral->rows, deferral->per_shards,
                        deferral->lag, deferral->depth,     deferral->tile};
    call_service(out_, offsetof(Services, defer),
                 str(", ptr ", name, ", ptr %outgoing, i64 ", shards, ", ptr ", define_words(words)));
  } else if (launch.shared_cycles) {
    const int64_t most = std::max(launch.shared_cycles, kernel.cycles);
    const std::string cycles =
        operands.empty() ? str(most) : out_.assign(str("mul ", operands[1].typed(), ", ", most / kernel.cycles));
    const bool may_be_short = !operands.empty() && !kernel.is_outlined;
    const std::string alone = out_.fresh("alone"), shared = out_.fresh("shared"), done = out_.fresh("launched");
    if (may_be_short) {
      out_.branch(out_.assign(str("icmp slt i64 ", cycles, ", ", cost::kParallelCycles)), alone, shared);
      out_.label(alone);
      out_.line(direct);
      out_.jump(done);
      out_.label(shared);
    }
    call_service(out_, offsetof(Services, share),
                 str(", ptr ", name, ", ptr %outgoing, i64 ", shards, ", i64 ", cycles));
    if (may_be_short) out_.jump(done), out_.label(done);
  } else {
    out_.line(direct);
  }
  return operands.empty() ? kernel.cycles : cost::kCallCycles;
}

bool CallEmitter::fits_in_table(const Instruction& instruction) const {
  const Launch* launch = instruction.launch();
  const auto is_fixed = [&](Slot slot) {
    return pointers_[slot].empty() && program_.buffers[slot].space != Space::Local &&
           !program_.buffers[slot].offset.is_symbolic();
  };
  return launch && !launch->shared_cycles && !launch->deferral && instruction.operands.empty() &&
         !takes_sizes(program_, program_.kernels[launch->kernel]) && std::ranges::all_of(launch->buffers, is_fixed);
}

int64_t CallEmitter::emit_table(std::span<const Reg> launches) {
  int64_t cycles = 0;
  Ints words;
  std::string names;
  for (const Reg reg : launches) {
    const Launch& launch = *function_.at(reg).launch();
    const Function& kernel = program_.kernels[launch.kernel];
    const std::string name = str("@kernel", launch.kernel);
    names += (names.empty() ? "ptr " : ", ptr ") + name;
    words.insert(words.end(), {kernel.shards, std::ssize(launch.buffers)});
    for (const BufferId id : launch.buffers) {
      const Buffer& buffer = program_.buffers[id];
      words.push_back(buffer.space == Space::Caller ? -1 - buffer.offset : buffer.offset);
    }
    table_size_ = std::max(table_size_, launch.buffers.size());
    cycles += kernel.cycles;
  }
  if (out_.module.is_new("@launch_all")) out_.module.define(kLaunchAll);
  const std::string kernels = out_.fresh("@kernels");
  out_.module.define(str(kernels, " = private constant [", launches.size(), " x ptr] [", names, "]\n"));
  out_.line(str("call void @launch_all(ptr ", kernels, ", i64 ", launches.size(), ", ptr ", define_words(words),
                ", ptr %pointers, ptr %arena, ptr %outgoing)"));
  return cycles;
}

void CallEmitter::undo_rotation(const Rotation& rotation, const std::vector<std::string>& table) {
  fill_table(table);
  call_service(out_, offsetof(Services, undo_rotation),
               str(", ptr %outgoing, i64 ", rotation.ring.size(), ", i64 ", rotation.carries, ", i64 ",
                   sizes_.value_of(out_, rotation.bytes)));
}

void CallEmitter::prepare_inspections() {
  if (program_.guard_bytes) guarded_buffers_ = define_words(program_.guarded);
}

int64_t CallEmitter::emit(const Inspect& inspect) {
  call_service(
      out_, offsetof(Services, inspect),
      str(", ptr %arena, ptr ", guarded_buffers_, ", i64 ",
          program_.guarded.size() * sizeof(int64_t) / sizeof(runtime::GuardedBuffer), ", i64 ", inspect.moment));
  return cost::kServiceCycles;
}

int64_t CallEmitter::emit(const HostCall& call) {
  fill_table(pointers(call.buffers));
  call_service(out_, offsetof(Services, call),
               str(", i64 ", call.handler, ", ptr %outgoing, i64 ", call.buffers.size()));
  return cost::kCyclesBetweenPolls;
}

int64_t CallEmitter::emit(const Ordering& ordering) {
  const Type& type = ordering.keys_type;
  const Size length = type.shape.back();
  const Sizes numbers = {static_cast<int64_t>(type.dtype), type.elements() / length, length, ordering.count,
                         ordering.is_falling};
  const std::string buffers = ", ptr " + pointer(ordering.keys) + ", ptr " + pointer(ordering.positions);
  call_service(out_, offsetof(Services, order),
               buffers + ", " + join(numbers, [&](const Size& size) { return "i64 " + sizes_.value_of(out_, size); }));
  return 10 * type.usual_elements();
}

int64_t CallEmitter::emit(const MatrixProduct& product) {
  const Shape& shape = product.left_type.shape;
  Sizes description = {static_cast<int64_t>(product.left_type.dtype), std::ssize(shape), product.columns};
  for (const Sizes* part : {&shape, &product.left.strides, &product.right.strides}) {
    description.insert(description.end(), part->begin(), part->end());
  }
  fill_table(pointers({product.result, product.left.buffer, product.right.buffer}));
  call_service(out_, offsetof(Services, multiply), ", ptr %outgoing, ptr " + define_words(description));
  return cost::kCyclesBetweenPolls;
}

int64_t CallEmitter::emit(const AtenCall& call) {
  fill_table(pointers(call.buffers));
  call_service(out_, offsetof(Services, call_aten), ", ptr %outgoing, ptr " + define_words(call.description));
  return cost::kCyclesBetweenPolls;
}

int64_t CallEmitter::emit(const Tile& tile) {
  fill_table(pointers({tile.stored, tile.plain.buffer}));
  call_service(out_, offsetof(Services, tile), ", ptr %outgoing, ptr " + define_words(describe(tile)));
  return cost::kServiceCycles + tile.type.elements();
}

int64_t CallEmitter::emit(const StreamedLaunch& launch) {
  std::vector<std::string> table;
  for (const StreamInput& input : launch.inputs) table.push_back(pointer(input.source));
  for (const Launch& variant : launch.variants) {
    table.push_back(str("@kernel", variant.kernel));
    for (const BufferId buffer : variant.buffers) table.push_back(pointer(buffer));
  }
  fill_table(table);
  call_service(out_, offsetof(Services, stream), ", ptr %outgoing, ptr " + define_words(describe(launch, program_)));
  return cost::kCyclesBetweenPolls;
}

std::string CallEmitter::define_words(const Sizes& words) {
  if (words.is_symbolic()) return sizes_.address_of(out_, words);
  const std::string name = out_.fresh("@words");
  out_.module.define(str(name, " = private constant [", words.size(), " x i64] [",
                         join(words, [](int64_t number) { return str("i64 ", number); }), "]\n"));
  return name;
}

}  // namespace tx::codegen
