#include <map>
#include <set>

#include "ir/cost_model.h"
#include "loop/copier.h"
#include "loop/passes.h"

namespace tx::loop {
namespace {

// The loads of one step that lie within a vector of each other, by their offsets.
using Neighbours = std::map<int64_t, Reg>;

Index offset_of(const Function& function, Reg load) {
  return index_of(function, function.at(load).operands[0]) + function.at(load).number;
}

std::vector<Neighbours> find_neighbours(const Function& function, Reg loop) {
  const Block& body = function.at(loop).body;
  if (function.at(loop).code != Code::For ||
      std::ranges::any_of(body, [&](Reg reg) { return function.at(reg).is_control(); }))
    return {};
  std::set<Slot> written;
  for (const Reg reg : body)
    std::ranges::copy(slots_written_by(function.at(reg)), std::inserter(written, written.end()));
  std::map<std::pair<Slot, std::map<Reg, Size>>, Neighbours> rows;
  for (const Reg reg : body) {
    const Instruction& load = function.at(reg);
    const bool is_line = load.code == Code::Load && load.stride == 1 && load.active == load.lanes &&
                         load.operands.size() == 1 && load.lanes * size_of(load.dtype) == cost::kLineBytes &&
                         !written.contains(load.slot);
    const Index offset = is_line ? offset_of(function, reg) : Index{};
    const auto is_fixed = [&](const auto& term) {
      return term.first == loop ? term.second == load.lanes
                                : function.at(term.first).lanes == 1 && !std::ranges::count(body, term.first);
    };
    if (offset.terms.contains(loop) && std::ranges::all_of(offset.terms, is_fixed))
      rows[{load.slot, offset.terms}][offset.constant] = reg;
  }
  std::vector<Neighbours> groups;
  for (auto& [key, loads] : rows) {
    while (!loads.empty()) {
      const auto end = loads.lower_bound(loads.begin()->first + function.at(loads.begin()->second).lanes);
      if (std::next(loads.begin()) != end) groups.emplace_back(loads.begin(), end);
      loads.erase(loads.begin(), end);
    }
  }
  return groups;
}

class LoadSharer : public Copier {
 public:
  using Copier::Copier;

 private:
  // The vectors that the group's highest load gave in the step before, and gives in this one.
  struct Window {
    const Neighbours* group;
    Reg variable, before = kNone, now = kNone;
  };

  Reg shifted(Reg low, Reg high, int64_t by) {
    return builder_.pure({Code::Shift, builder_.at(low).dtype, builder_.at(low).lanes, {low, high}, Op::Copy, by});
  }

  Reg load_at(Reg load, Reg loop, Reg counter) {
    const Instruction& like = from_.at(load);
    const Index before = offset_of(from_, load);
    Index address{before.constant, 1};
    for (const auto& [term, factor] : before.terms)
      address = address + builder_.index_of(term == loop ? counter : copy_of(term)) * factor;
    return builder_.load(like.slot, like.dtype, address, {like.lanes, like.lanes}, kNone, true);
  }

  Reg copy(Reg reg) override {
    const Instruction& instruction = from_.at(reg);
    if (const auto found = windows_.find(reg); found != windows_.end()) {
      Window& window = *found->second;
      const auto& [highest, last] = *window.group->rbegin();
      if (window.now == kNone) {
        window.before = builder_.read(window.variable);
        builder_.write(window.variable, window.now = load_at(last, loop_, copy_of(loop_)));
      }
      return reg == last
                 ? window.now
                 : shifted(window.before, window.now, instruction.lanes - (highest - offset_of(from_, reg).constant));
    }
    const std::vector<Neighbours> groups = find_neighbours(from_, reg);
    if (groups.empty()) return Copier::copy(reg);
    loop_ = reg;
    const Reg begin = copy_of(instruction.operands[0]);
    builder_.branch(builder_.less(begin, copy_of(instruction.operands[1])), [&] {
      for (const Neighbours& group : groups) {
        // Only its last lanes are used, and the memory before the first load may not be there.
        const Reg first = load_at(group.begin()->second, reg, begin);
        const Reg variable = builder_.variable(shifted(first, first, group.rbegin()->first - group.begin()->first));
        const auto window = std::make_shared<Window>(&group, variable);
        for (const auto& [offset, load] : group) windows_[load] = window;
      }
      Copier::copy(reg);
    });
    return kNone;
  }

  std::map<Reg, std::shared_ptr<Window>> windows_;  // by load
  Reg loop_ = kNone;
};

void share_loads_in(Function& function) {
  bool has_any = false;
  for_each_instruction(function, function.body,
                       [&](Reg reg, const Instruction&) { has_any |= !find_neighbours(function, reg).empty(); });
  if (!has_any) return;
  FunctionBuilder builder;
  function = LoadSharer(function, builder).run();
  drop_unused(function);
}

}  // namespace

void share_neighbour_loads(Program& program) {
  share_loads_in(program.entry);
  std::ranges::for_each(program.kernels, share_loads_in);
}

}  // namespace tx::loop
