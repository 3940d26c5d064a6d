import torch_ext as tx
from torch_ext.planner import Buffer

buffers = [Buffer("a", 0, 3, 400), Buffer("b", 2, 6, 200), Buffer("c", 3, 8, 400)]
plan = tx.planner.plan(buffers)
assert (plan.height, plan.lower_bound, plan.status) == (600, 600, "optimal")
assert plan.offsets["a"] == plan.offsets["c"]
assert tx.planner.plan(buffers, capacity=512).status == "infeasible"

import torch


def twice(x):
    first = x.cumsum(0).amax(1)
    return (x + first).cumsum(1).amax(0)


memory = tx.lower(twice, torch.ones(256, 256)).memory_plan()
assert memory.arena_bytes == memory.lower_bound_bytes < sum(buffer.size for buffer in memory.buffers)
print(memory.to_csv())  # to_svg() gives a picture, also as text
