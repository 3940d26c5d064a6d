"""Records one op on the device, outside any loop. It uses the lowerings that loops use."""

import contextlib
from typing import Any

import torch

from torch_ext import _C
from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.errors import line_text
from torch_ext._device import pending
from torch_ext._device import storage as storages
from torch_ext._device.borrowing import MAX_PROMPT_RESULT_BYTES
from torch_ext._device.expansions import new_seed
from torch_ext._device.inputs import inputs_of
from torch_ext._dispatch.aten_call import needs_values
from torch_ext._dispatch.aten_mode import Args, AtenMode, Kwargs, Op, decomposing
from torch_ext._dispatch.function_mode import needs_gradient
from torch_ext._ir.array import Array, Shape, literal
from torch_ext._ir.dtypes import MASK_DTYPES, NATIVE
from torch_ext._storage.cells import CPU, View
from torch_ext._storage.history import gradient_error
from torch_ext._torch_private import device as private_device
from torch_ext._tracing.recording import Recording


def upload(tensor: torch.Tensor) -> torch.Tensor:
    buffer = storages.snapshot(tensor)
    pending.note_upload(buffer)
    return storages.tensor_over(buffer)


class OpRecording(Recording):
    """The recording of one op. Its results are real tensors of the device, and its writes count once it commits."""

    def __init__(self) -> None:
        super().__init__(is_reused=False)
        self._inputs = inputs_of(self)
        self._made: list[_C.Value] = []

    def view_of(self, tensor: torch.Tensor) -> View:
        if not tensor.is_cpu:
            return self._inputs.view_of(tensor)
        if tensor.ndim == 0 and tensor.dtype in NATIVE:
            return self.new_view(literal(tensor.item(), tensor.dtype, _C.Origin.SCALAR_TENSOR))
        return self._inputs.view_of(upload(tensor))

    def new_tensor(self, value: Array, strides: Shape | None = None, *, device: torch.device = CPU) -> torch.Tensor:
        self._made.append(storages.as_own_value(value, is_shared=self._inputs.is_a_storages_value(value)))
        return storages.new_tensor(self._made[-1], strides)

    def rebind(self, tensor: torch.Tensor, view: View, what: str) -> None:
        private_device.on_cpu_kernel(torch.ops.aten.set_.source_Tensor)(
            tensor, self.new_tensor(view.read(self.scope), view.geometry.strides)
        )

    def next_random_state(self) -> Array:
        return Array.of(new_seed())

    def commit(self, operands: Any = ()) -> None:
        borrowed = self._inputs.borrowed()
        written = [(source.tensor, cell.value) for cell, source in borrowed if cell in self.scope.first_writes]
        for _, source in borrowed:
            source.freeze()
        writes = self._inputs.writes(operands, is_one_op=True)
        pending.commit(self._made, writes, self.builder.take_effects())
        self.release()
        if any(source.is_large for _, source in borrowed) and (writes or not self._can_wait()):
            pending.sync("an op on a view or a stream of CPU memory")
        for tensor, value in written:
            tensor.copy_(storages.new_tensor(storages.as_own_value(value, is_shared=True)))

    def _can_wait(self) -> bool:
        """Returns whether it is an op on a stream whose result is best fused into what follows."""
        sizes = [x.size * x.dtype.itemsize for x in map(Array.of, self._made)]
        return (
            any(x.alias.layout_view.streams for x in self._inputs.aliases)
            and max(sizes, default=0) > MAX_PROMPT_RESULT_BYTES
        )


def refuse_gradient_to_cpu(recording: Recording, operands: Any) -> None:
    """Refuses a write with a gradient through a view of CPU memory.

    Autograd would give the history of such a write to the alias, and not to its source.
    """
    is_written = any(cell in recording.scope.first_writes for cell, _ in inputs_of(recording).borrowed())
    if is_written and needs_gradient(private.tree_leaves(operands)):
        raise gradient_error(
            "A write with a gradient through a view or a stream of a CPU tensor",
            "Write to the tensor itself, or do it under torch.no_grad().",
        )


class _DeviceMode(AtenMode):
    """Records one op without being entered as a mode: a decomposition's ops reach the device's kernels anyway."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def recording_inner_ops(self) -> contextlib.AbstractContextManager[Any]:
        return private_device.below_autograd()

    def _call_aten(self, op: Op, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
        named = dict(zip(private.schema_of(op).parameters, args, strict=False)) | kwargs
        tensors = [x for x in private.tree_leaves(named) if isinstance(x, torch.Tensor)]
        has_mask = "indices" in named and any(
            x is not None and x.dtype in MASK_DTYPES for x in private.tree_leaves(named["indices"])
        )
        # A draw must see the generator as it is now.
        if has_mask or not tensors or needs_values(op, named) or torch.Tag.nondeterministic_seeded in op.tags:
            return _run_on_host(op, named)
        return super()._call_aten(op, args, kwargs, device)


def _run_on_host(op: Op, named: Kwargs) -> Any:
    """Runs the op now, on CPU copies."""
    pending.require_real_operands()
    schema = private.schema_of(op)
    counters.count("fallbacks", f"{op} at {line_text(_C.user_line())}")

    def to_host(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor) and not value.is_cpu
        return pending.computed(value, str(op)).clone() if is_tensor else value

    arguments = private.tree_map(to_host, named) | ({"device": "cpu"} if "device" in schema.parameters else {})
    with private_device.below_autograd():
        result = op(**arguments)
        for name in schema.written:
            for target, value in zip(
                private.tree_leaves(named.get(name)), private.tree_leaves(arguments.get(name)), strict=True
            ):
                if target is not None:
                    target.resize_(value.shape).copy_(value)
    if any(schema.returned):
        return schema.results_among(named)
    return private.tree_map(lambda x: upload(x) if isinstance(x, torch.Tensor) else x, result)


@private.hidden_from_dynamo
def record_op(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if not decomposing.ops:
        pending.sync_if_due()
    recording = OpRecording()
    with recording.activated():
        result = _DeviceMode(recording).record(AtenMode.compute, op, args, kwargs)
        if recording.inputs:
            refuse_gradient_to_cpu(recording, (args, kwargs))
        recording.commit((args, kwargs))
    return result
