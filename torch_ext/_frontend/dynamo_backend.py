"""`torch.compile(model, backend="torch_ext")`: each graph that Dynamo captures is given to `compile`.

Eager code runs between two graphs, and may rely on what `compile` does not keep: a result's strides, and that it shares
storage with an input or with another result. So such a result is made again, as a view, after the program has run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.errors import AliasError, ArgumentError, UnsupportedError
from torch_ext._base.options import current_options
from torch_ext._frontend.compile import CompiledFunction
from torch_ext._frontend.one_graph import restore_control_flow
from torch_ext._frontend.symbolic_calls import slots_of
from torch_ext._ir.sources import geometry_of
from torch_ext._ir.strides import Geometry
from torch_ext._torch_private import dynamo
from torch_ext._tracing.number import Number
from torch_ext._tracing.recording import Recording, active, current


class _View:
    """A result that lies in an argument, or in one of the tensors that the program gives."""

    def __init__(self, owner: int, geometry: Geometry | None, *, is_detached: bool = False) -> None:
        self.owner = owner  # among the arguments, followed by those tensors
        self.geometry = geometry  # its offset counts from the owner's. None: the owner itself.
        self.is_detached = is_detached

    def among(self, owners: Sequence[Tensor]) -> Tensor:
        owner = owners[self.owner]
        if self.geometry is None:
            return owner
        sizes, strides, offset = self.geometry
        return (owner.detach() if self.is_detached else owner).as_strided(
            sizes, strides, owner.storage_offset() + offset
        )


class _Outcome(NamedTuple):
    owners: list[Tensor]
    results: Any  # with a _View for each tensor
    is_grad_enabled: bool  # as the graph leaves it

    def results_for(self, arguments: Sequence[Any]) -> Any:
        owners = [*arguments, *self.owners]
        leaves, structure = private.tree_flatten(self.results)
        with torch.enable_grad():
            made = {id(leaf): leaf.among(owners) for leaf in leaves if isinstance(leaf, _View)}
        torch.set_grad_enabled(self.is_grad_enabled)
        return private.tree_unflatten([made.get(id(leaf), leaf) for leaf in leaves], structure)


def _as_views(recording: Recording, arguments: Sequence[Any], results: Any) -> tuple[list[Tensor], Any]:
    def is_tensor(value: Any) -> bool:
        return isinstance(value, Tensor) and not isinstance(value, Number)

    with recording.running(user_code=False):
        views = {id(x): recording.view_of(x) for x in (*arguments, *private.tree_leaves(results)) if is_tensor(x)}
    positions = {views[id(x)].cell: k for k, x in enumerate(arguments) if is_tensor(x)}
    sharing: dict[object, list[Tensor]] = {}
    for result in {id(x): x for x in private.tree_leaves(results) if is_tensor(x)}.values():
        sharing.setdefault(views[id(result)].cell, []).append(result)

    owners: list[Tensor] = []
    places: dict[int, _View] = {}
    for cell, members in sharing.items():
        geometries = [views[id(x)].geometry for x in members]
        if cell in positions:
            position, owner = positions[cell], arguments[positions[cell]]
        else:
            position = len(arguments) + len(owners)
            owner = members[0] if len(members) == 1 and members[0].is_contiguous() else _owner_of(members, geometries)
            owners.append(owner)
        start = views[id(owner)].geometry.offset if id(owner) in views else 0
        for member, geometry in zip(members, geometries, strict=True):
            if member.dtype is not owner.dtype:
                raise UnsupportedError.at("Two tensors of different dtypes share their storage across a graph break")
            place = None if member is owner else geometry._replace(offset=geometry.offset - start)
            places[id(member)] = _View(position, place, is_detached=not member.requires_grad)
    return owners, private.tree_map(lambda x: places.get(id(x), x), results)


def _owner_of(members: Sequence[Tensor], geometries: Sequence[Geometry]) -> Tensor:
    """Returns a tensor that starts where their storage does, and holds them all."""
    base = dynamo.base_of(max(members, key=lambda member: member.requires_grad))
    geometry = geometry_of(base)
    end = max(other.offset + other.span for other in geometries)
    if geometry.offset or geometry.span != base.numel() or geometry.span < end or geometry.repeats:
        return base.as_strided((end,), (1,), 0)
    if base.is_contiguous():
        return base
    return base.permute(sorted(range(base.ndim), key=lambda dim: -geometry.strides[dim]))


def _unwrap_floats(module: torch.fx.GraphModule) -> list[int]:
    """Makes floats of the inputs that Dynamo wraps in tensors, so that an op can ask for their values.

    Returns their positions.
    """
    positions = []
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if dynamo.is_wrapped_float(node) and all((x.op, x.target) == ("call_method", "item") for x in node.users):
            positions.append(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                module.graph.erase_node(user)
    return positions


class _NotRecordableError(Exception):
    """Tells an error of recording from one of running, after which the graph must not run again."""


class _OnDeviceError(Exception):
    """The graph uses the device, which records everything by itself."""


def compile_graph(module: torch.fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. A size that is symbolic there is so in the program too.

    torch.compile's users expect any graph to run. One that cannot be recorded runs eagerly, as a counted fallback.
    """
    if settings:
        raise ArgumentError.at(
            f"The torch_ext back end of torch.compile takes no {' or '.join(settings)}", "Use torch_ext.options."
        )
    restore_control_flow(module)
    floats = _unwrap_floats(module)
    forward = dynamo.generated_forward(module)
    obstacle: Exception | None = None  # to recording the graph
    uses_device = False

    def graph_of_dynamo(*arguments: Any) -> _Outcome:
        try:
            if active.recording is None:
                raise _OnDeviceError
            current().runs_eagerly_if_refused = True
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                results, is_grad_enabled = forward(*arguments), torch.is_grad_enabled()
            if current().device.is_lazy:
                raise _OnDeviceError
            with torch.enable_grad():
                return _Outcome(*_as_views(current(), arguments, results), is_grad_enabled)
        except _OnDeviceError:
            raise
        except Exception as error:  # if eager torch raises it too, the eager run will
            raise _NotRecordableError(error) from None

    if not dynamo.is_safe_to_record(module):
        obstacle = UnsupportedError("it enters a transform of torch.func")
    sizes = list(map(dynamo.names_of_sizes, module.graph.find_nodes(op="placeholder")))

    def names_of_numbers(arguments: Sequence[Any]) -> list[str | None]:
        padded = ([*sizes[k], *[None] * len(slots)][: len(slots)] for k, slots in slots_of(arguments).items())
        return [name for names in padded for name in names]

    compiled = CompiledFunction(graph_of_dynamo, strict=False, dynamic=names_of_numbers)

    def run(*given: Any) -> Any:
        nonlocal obstacle, uses_device
        arguments = list(given)
        for position in floats:
            arguments[position] = arguments[position].item()
        if current_options().eager or active.recording is not None or uses_device:
            return forward(*arguments)
        reason = obstacle
        if reason is None:
            try:
                return compiled(*arguments).results_for(arguments)
            except _OnDeviceError:
                uses_device = True
                return forward(*arguments)
            except _NotRecordableError as error:
                reason = obstacle = error.args[0]
            except (AliasError, ArgumentError, UnsupportedError) as error:  # raised before anything is written
                reason = error
        counters.count("fallbacks", f"a whole graph of torch.compile: {str(reason).partition(chr(10))[0]}")
        return forward(*arguments)

    return run
