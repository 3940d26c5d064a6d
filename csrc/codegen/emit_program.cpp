#include "codegen/emit_program.h"

#include <algorithm>
#include <span>
#include <utility>

#include "codegen/emit_kernel.h"
#include "codegen/services.h"
#include "kernel/describe_moves.h"

namespace tx::codegen {
namespace {

using namespace kernel;
using runtime::Services;

// A loop asks the runtime about interrupts after about this much work.
constexpr int64_t kCyclesBetweenPolls = 1 << 20;
constexpr int64_t kHeapCycles = 100;
// LLVM takes time quadratic in the length of a basic block.
constexpr int64_t kStatementsPerBlock = 128;
// In a block whose launches pass this many pointers, a run of them is a table, which costs LLVM next to nothing.
constexpr size_t kManyPointers = 1500, kShortestTable = 8;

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

class ProgramEmitter {
 public:
  ProgramEmitter(const Program& program, const Target& target) : program_(program), module_(target), out_(module_) {}

  std::string run() {
    pointers_.resize(program_.buffers.size());
    for (size_t id = 0; id < pointers_.size(); ++id) {
      const Buffer& buffer = program_.buffers[id];
      if (buffer.space == Space::Registers) {
        pointers_[id] = allocate_in_registers(buffer.type);
      } else if (buffer.space == Space::Heap) {
        heap_variables_[static_cast<BufferId>(id)] = out_.allocate("ptr", 8);
      }
    }
    // LLVM would look at all the uses of a variable each time that it rewrites one, which is quadratic.
    out_.line("%table = " + opaque("ptr", "%table_memory"));
    poll_budget_ = out_.allocate("i64", 8);
    out_.line(str("store i64 ", kCyclesBetweenPolls, ", ptr ", poll_budget_));
    emit(program_.body);
    out_.allocate(str("[", table_size_, " x ptr]"), 64, "%table_memory");
    out_.line("ret i32 0");
    out_.label("failed");
    out_.line("ret i32 1");
    out_.finish("i32 @run(ptr noalias readonly %pointers, ptr %arena, ptr %services)");
    return module_.finish();
  }

 private:
  // LLVM 22's SROA joins the vector stores that one load reads at the store with the highest address, though the
  // others may come later and their values not yet exist. It leaves that out for a variable that has a marker.
  std::string allocate_in_registers(const Type& type) {
    const std::string variable = out_.allocate(str("[", type.bytes(), " x i8]"), type.bytes() > 16 ? 64 : 16);
    if (type.elements() > 1) out_.call("void", "llvm.lifetime.start.p0", {{"ptr", variable}});
    return variable;
  }

  // Returns the cycles of one pass, loops inside it aside.
  int64_t emit(const Block& block) {
    int64_t cycles = 1, statements = 0;
    size_t passed = 0;
    for (const Statement& statement : block) {
      if (fits_in_table(statement)) passed += std::get<Launch>(statement).buffers.size();
    }
    for (auto at = block.begin(); at != block.end();) {
      const auto fits = [&](const Statement& statement) { return fits_in_table(statement); };
      const auto end = passed < kManyPointers ? at : std::find_if_not(at, block.end(), fits);
      if (end - at >= static_cast<ptrdiff_t>(kShortestTable)) {
        cycles += emit_table({std::exchange(at, end), end});
      } else {
        match(*at++, [&](const auto& part) { cycles += emit(part); });
      }
      if (++statements % kStatementsPerBlock == 0) start_basic_block();
    }
    return std::min(cycles, kCyclesBetweenPolls);
  }

  bool fits_in_table(const Statement& statement) const {
    const Launch* launch = std::get_if<Launch>(&statement);
    if (!launch || launch->shared_cycles) return false;
    const Kernel& kernel = program_.kernels[launch->kernel];
    const auto is_fixed = [&](BufferId id) {
      const Space space = program_.buffers[id].space;
      return pointers_[id].empty() && (space == Space::Caller || space == Space::Arena);
    };
    return !kernel.calls_services && kernel.shards_slot == kNone && std::ranges::all_of(launch->buffers, is_fixed);
  }

  int64_t emit_table(std::span<const Statement> launches) {
    int64_t cycles = 0;
    Ints words;
    std::string names;
    for (const Statement& statement : launches) {
      const Launch& launch = std::get<Launch>(statement);
      const Kernel& kernel = program_.kernels[launch.kernel];
      const std::string name = str("@kernel", launch.kernel);
      if (module_.is_new(name)) define(name, kernel);
      names += (names.empty() ? "ptr " : ", ptr ") + name;
      words.insert(words.end(), {kernel.shards, std::ssize(launch.buffers)});
      for (const BufferId id : launch.buffers) {
        const Buffer& buffer = program_.buffers[id];
        words.push_back(buffer.space == Space::Caller ? ~buffer.offset : buffer.offset);
      }
      table_size_ = std::max(table_size_, launch.buffers.size());
      cycles += kernel.cycles;
    }
    if (module_.is_new("@launch_all")) module_.define(kLaunchAll);
    const std::string kernels = out_.fresh("@kernels");
    module_.define(str(kernels, " = private constant [", launches.size(), " x ptr] [", names, "]\n"));
    out_.line(str("call void @launch_all(ptr ", kernels, ", i64 ", launches.size(), ", ptr ", define_words(words),
                  ", ptr %pointers, ptr %arena, ptr %table)"));
    return cycles;
  }

  // By a branch that LLVM cannot see is always taken.
  void start_basic_block() {
    const std::string next = out_.fresh("next"), count = out_.assign(opaque("i64", str(++basic_blocks_)));
    out_.branch(out_.assign("icmp ne i64 " + count + ", 0"), next, "failed", /*false_is_rare=*/true);
    out_.label(next);
  }

  // Made anew at each use, since a function with thousands of live pointers is slow to compile.
  std::string pointer(BufferId id) {
    const Buffer& buffer = program_.buffers[id];
    if (!pointers_[id].empty()) return pointers_[id];
    if (buffer.space == Space::Caller) return load_pointer(out_, "%pointers", buffer.offset);
    if (buffer.space == Space::Local) return "null";
    if (buffer.space == Space::Heap) return out_.assign("load ptr, ptr " + heap_variables_.at(id));
    return out_.assign(str("getelementptr i8, ptr %arena, i64 ", buffer.offset));
  }

  std::vector<std::string> pointers(const std::vector<BufferId>& buffers) {
    std::vector<std::string> names;
    for (const BufferId buffer : buffers) names.push_back(pointer(buffer));
    return names;
  }

  void fill_table(const std::vector<std::string>& names) {
    table_size_ = std::max(table_size_, names.size());
    for (size_t k = 0; k < names.size(); ++k) {
      out_.line("store ptr " + names[k] + ", ptr " + out_.assign(str("getelementptr ptr, ptr %table, i64 ", k)));
    }
  }

  std::string flag(BufferId buffer) {
    return out_.assign("icmp ne i8 " + out_.assign("load i8, ptr " + pointer(buffer)) + ", 0");
  }

  int64_t emit(const Launch& launch) {
    const Kernel& kernel = program_.kernels[launch.kernel];
    if (launch.is_inlined) {
      emit_kernel(out_, kernel, pointers(launch.buffers), /*is_inlined=*/true);
      return kernel.cycles;
    }
    const std::string name = str("@kernel", launch.kernel);
    if (module_.is_new(name)) define(name, kernel);
    std::vector<std::string> table = pointers(launch.buffers);
    if (kernel.calls_services) table.insert(table.begin() + kernel.slots, "%services");
    fill_table(table);
    if (launch.shared_cycles || kernel.shards_slot != kNone) {
      const std::string shards =
          kernel.shards_slot == kNone ? str(kernel.shards) : out_.assign("load i64, ptr " + table[kernel.shards_slot]);
      call_service(
          out_, offsetof(Services, share),
          str(", ptr ", name, ", ptr %table, i64 ", shards, ", i64 ", std::max(launch.shared_cycles, kernel.cycles)));
    } else {
      out_.line(str("call void ", name, "(ptr %table, i64 0, i64 ", kernel.shards, ")"));
    }
    // A kernel returns nothing, so the runtime is asked whether it failed.
    if (kernel.calls_services) call_service(out_, offsetof(Services, poll), "");
    return kernel.cycles;
  }

  void define(const std::string& name, const Kernel& kernel) {
    FunctionWriter function(module_);
    std::vector<std::string> slots;
    for (int slot = 0; slot < kernel.slots; ++slot) slots.push_back(load_pointer(function, "%table", slot));
    if (kernel.calls_services) {
      function.line("%services = load ptr, ptr " +
                    function.assign(str("getelementptr ptr, ptr %table, i64 ", kernel.slots)));
    }
    emit_kernel(function, kernel, slots, /*is_inlined=*/false);
    if (kernel.calls_services) {
      function.line("ret void");
      function.label("failed");
    }
    function.line("ret void");
    function.finish(str("internal void ", name, "(ptr %table, i64 %begin, i64 %end)"));
  }

  // Where a ring's pointers are kept from step to step, and what they were before the loop.
  struct RingState {
    std::vector<std::string> variables, originals, outer;
  };

  int64_t emit(const Loop& loop) {
    std::vector<RingState> rings;
    for (const Rotation& rotation : loop.rotations) {
      RingState& ring = rings.emplace_back(RingState{.originals = pointers(rotation.ring)});
      for (size_t k = 0; k < rotation.ring.size(); ++k) {
        ring.outer.push_back(pointers_[rotation.ring[k]]);
        ring.variables.push_back(out_.allocate("ptr", 8));
        out_.line("store ptr " + ring.originals[k] + ", ptr " + ring.variables[k]);
      }
    }

    const std::string head = out_.fresh("head"), body = out_.fresh("step"), poll = out_.fresh("poll"),
                      done = out_.fresh("done");
    out_.jump(head);
    out_.label(head);
    for (size_t r = 0; r < rings.size(); ++r) {
      for (size_t k = 0; k < rings[r].variables.size(); ++k) {
        pointers_[loop.rotations[r].ring[k]] = out_.assign("load ptr, ptr " + rings[r].variables[k]);
      }
    }
    int64_t cycles = emit(loop.condition);
    out_.branch(flag(loop.flag), body, done);

    out_.label(body);
    cycles += emit(loop.body);
    for (size_t r = 0; r < rings.size(); ++r) {
      const std::vector<std::string> current = pointers(loop.rotations[r].ring);
      for (size_t k = 0; k < current.size(); ++k) {
        out_.line("store ptr " + current[(k + 1) % current.size()] + ", ptr " + rings[r].variables[k]);
      }
    }
    const std::string left = out_.assign(str("sub i64 ", out_.assign("load i64, ptr " + poll_budget_), ", ", cycles));
    out_.line("store i64 " + left + ", ptr " + poll_budget_);
    out_.branch(out_.assign("icmp sgt i64 " + left + ", 0"), head, poll, /*false_is_rare=*/true);

    out_.label(poll);
    out_.line(str("store i64 ", kCyclesBetweenPolls, ", ptr ", poll_budget_));
    call_service(out_, offsetof(Services, poll), "");
    out_.jump(head);

    out_.label(done);
    for (size_t r = 0; r < rings.size(); ++r) undo_rotation(loop.rotations[r], rings[r]);
    return 1;
  }

  void undo_rotation(const Rotation& rotation, const RingState& ring) {
    std::vector<std::string> names = pointers(rotation.ring);
    names.insert(names.end(), ring.originals.begin(), ring.originals.end());
    fill_table(names);
    call_service(out_, offsetof(Services, undo_rotation),
                 str(", ptr %table, i64 ", rotation.ring.size(), ", i64 ", rotation.carries, ", i64 ",
                     program_.buffers[rotation.ring[0]].type.bytes()));
    for (size_t k = 0; k < rotation.ring.size(); ++k) pointers_[rotation.ring[k]] = ring.outer[k];
  }

  int64_t emit(const Branch& branch) {
    const std::string labels[] = {out_.fresh("then"), out_.fresh("else")}, done = out_.fresh("joined");
    out_.branch(flag(branch.flag), labels[0], labels[1]);
    int64_t cycles = 0;
    for (const int side : {0, 1}) {
      out_.label(labels[side]);
      cycles = std::max(cycles, emit(side == 0 ? branch.on_true : branch.on_false));
      out_.jump(done);
    }
    out_.label(done);
    return cycles;
  }

  int64_t emit(const Check& check) {
    require(out_, flag(check.flag), check.handler,
            [&] { return out_.assign("load i64, ptr " + pointer(check.detail)); });
    return 1;
  }

  int64_t emit(const Allocate& allocate) {
    const std::string elements = out_.assign("load i64, ptr " + pointer(allocate.elements));
    call_service(out_, offsetof(Services, allocate),
                 str(", ptr ", heap_variables_.at(allocate.buffer), ", i64 ", elements, ", i64 ",
                     size_of(program_.buffers[allocate.buffer].type.dtype)));
    return kHeapCycles;
  }

  int64_t emit(const Free& free) {
    call_service(out_, offsetof(Services, release), ", ptr " + pointer(free.buffer));
    return kHeapCycles;
  }

  int64_t emit(const Inspect& inspect) {
    if (guarded_buffers_.empty()) {
      Ints words;
      for (const auto& [id, offset, bytes, lower, upper] : program_.guarded) {
        words.insert(words.end(), {id, offset, bytes, lower, upper});
      }
      guarded_buffers_ = define_words(words);
    }
    call_service(
        out_, offsetof(Services, inspect),
        str(", ptr %arena, ptr ", guarded_buffers_, ", i64 ", program_.guarded.size(), ", i64 ", inspect.moment));
    return kHeapCycles;
  }

  int64_t emit(const HostCall& call) {
    fill_table(pointers(call.buffers));
    call_service(out_, offsetof(Services, call),
                 str(", i64 ", call.handler, ", ptr %table, i64 ", call.buffers.size()));
    return kCyclesBetweenPolls;
  }

  int64_t emit(const Ordering& ordering) {
    const Type& type = ordering.keys_type;
    const int64_t length = type.shape.back();
    const Ints numbers = {static_cast<int64_t>(type.dtype), type.elements() / length, length, ordering.count,
                          ordering.is_falling};
    const std::string buffers = ", ptr " + pointer(ordering.keys) + ", ptr " + pointer(ordering.positions);
    call_service(out_, offsetof(Services, order),
                 buffers + ", " + join(numbers, [](int64_t number) { return str("i64 ", number); }));
    return 10 * type.elements();
  }

  int64_t emit(const MatrixProduct& product) {
    const Shape& shape = product.left_type.shape;
    Ints description = {static_cast<int64_t>(product.left_type.dtype), std::ssize(shape), product.columns};
    for (const Ints* part : {&shape, &product.left.strides, &product.right.strides}) {
      description.insert(description.end(), part->begin(), part->end());
    }
    fill_table(pointers({product.result, product.left.buffer, product.right.buffer}));
    call_service(out_, offsetof(Services, multiply), ", ptr %table, ptr " + define_words(description));
    return kCyclesBetweenPolls;
  }

  int64_t emit(const AtenCall& call) {
    fill_table(pointers(call.buffers));
    call_service(out_, offsetof(Services, call_aten), ", ptr %table, ptr " + define_words(call.description));
    return kCyclesBetweenPolls;
  }

  int64_t emit(const Tile& tile) {
    fill_table(pointers({tile.stored, tile.plain.buffer}));
    call_service(out_, offsetof(Services, tile), ", ptr %table, ptr " + define_words(describe(tile)));
    return kHeapCycles + tile.type.elements();
  }

  int64_t emit(const StreamedLaunch& launch) {
    std::vector<std::string> table;
    for (const StreamInput& input : launch.inputs) table.push_back(pointer(input.source));
    for (const Launch& variant : launch.variants) {
      table.push_back(str("@kernel", variant.kernel));
      if (module_.is_new(table.back())) define(table.back(), program_.kernels[variant.kernel]);
      for (const BufferId buffer : variant.buffers) table.push_back(pointer(buffer));
    }
    fill_table(table);
    call_service(out_, offsetof(Services, stream), ", ptr %table, ptr " + define_words(describe(launch, program_)));
    return kCyclesBetweenPolls;
  }

  std::string define_words(const Ints& words) {
    const std::string name = out_.fresh("@words");
    module_.define(str(name, " = private constant [", words.size(), " x i64] [",
                       join(words, [](int64_t number) { return str("i64 ", number); }), "]\n"));
    return name;
  }

  const Program& program_;
  ModuleWriter module_;
  FunctionWriter out_;
  std::vector<std::string> pointers_;               // of the buffers in registers, and of those in a ring
  std::map<BufferId, std::string> heap_variables_;  // where the pointer of each is kept
  std::string poll_budget_, guarded_buffers_;
  int64_t basic_blocks_ = 0;
  size_t table_size_ = 1;  // %table passes pointers to kernels and services
};

}  // namespace

std::string emit_program(const Program& program, const Target& target) { return ProgramEmitter(program, target).run(); }

}  // namespace tx::codegen
