#include "storage/guard_storage.h"

#include <utility>

namespace tx::storage {
namespace {

using namespace kernel;

void add_inspections(Block& block) {
  for (Statement& statement : std::exchange(block, {Inspect{}})) {
    if (auto* loop = std::get_if<Loop>(&statement)) {
      add_inspections(loop->condition);
      add_inspections(loop->body);
    } else if (auto* branch = std::get_if<Branch>(&statement)) {
      add_inspections(branch->on_true);
      add_inspections(branch->on_false);
    }
    block.push_back(std::move(statement));
    block.push_back(Inspect{});
  }
}

}  // namespace

void guard_storage(Program& program) {
  for (Buffer& buffer : program.buffers) {
    if (buffer.space == Space::Registers) buffer.space = Space::Arena;
  }
  add_inspections(program.body);
  program.guard_bytes = runtime::kGuardBytes;
}

}  // namespace tx::storage
