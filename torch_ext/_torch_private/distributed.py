"""What the lazy device needs of torch.distributed's private API."""

from typing import Any

import torch

from torch_ext._torch_private import OpOverload


def collective_ops() -> list[OpOverload]:
    """Returns the ops through which a process group reaches the back end for a device."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    own = (name.removeprefix("c10d::") for name in names if name.startswith("c10d::"))
    ops = (getattr(torch.ops.c10d, name).default for name in own)
    return [op for op in ops if "ProcessGroup" in str(op._schema)]


def wait_for(boxed_work: Any) -> None:
    if boxed_work is not None:
        torch.distributed.Work.unbox(boxed_work).wait()


def finished_work(tensors: list[torch.Tensor]) -> Any:
    """Returns, as the dispatcher takes it, a work whose future has these."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()
