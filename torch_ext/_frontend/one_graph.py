"""Our control flow inside `torch.compile(fullgraph=True)`, where it cannot break the graph.

Dynamo traces each body once, as a subgraph, between two markers that give it its arguments and take its results. The
back end then cuts out what lies between them, and makes it a real body again. So the values are computed by our own
loops, and Dynamo's trace decides only the types, which are checked.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_ext import _torch_private as private
from torch_ext._base.errors import CarryMismatchError, OperandError, UnsupportedError
from torch_ext._ir.array import check
from torch_ext._ir.dtypes import python_type, type_text
from torch_ext._staging import api
from torch_ext._storage.tensor import RecordedTensor
from torch_ext._torch_private import dynamo
from torch_ext._tracing.recording import current

Body = Callable[..., Sequence[Any]]
_in_graph: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.allow_in_graph


# While Dynamo traces. The markers run only on its fake tensors.


def _fresh(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.clone(memory_format=torch.contiguous_format)
    is_int, is_bool = isinstance(value, int | torch.SymInt), isinstance(value, bool | torch.SymBool)
    return torch.zeros((), dtype=torch.bool if is_bool else torch.int64 if is_int else torch.float64)


@_in_graph
def _open_body(*examples: Any) -> tuple[Tensor, ...]:
    """Returns the body's arguments. One more result ties the markers together, however few arguments there are."""
    return *map(_fresh, examples), torch.zeros(())


@_in_graph
def _close_body(tie: Tensor, *results: Any) -> tuple[Tensor, ...]:
    """Stands for the body, until the back end puts the function in its place."""
    return tuple(map(_fresh, (*results, tie)))


@_in_graph
def _control_flow(name: str, bodies: list[Any], settings: list[Any], operands: list[Any], results: list[Any]) -> Any:
    return tuple(map(_fresh, results))


@_in_graph
def _part(x: Tensor, *index: Any) -> Tensor:
    """Returns `x[index]`.

    torch would ask for the value of a symbolic int there, on which the result's type does not depend.
    """
    return x[tuple(0 if isinstance(item, torch.SymInt) else item for item in index)]


@_in_graph
def _set_part(x: Tensor, value: Any, *index: Any) -> None:
    x[tuple(0 if isinstance(item, torch.SymInt) else item for item in index)] = value


@_in_graph
def _boxed(number: Any) -> Tensor:
    """Wraps a number in a tensor, as a subgraph cannot return a float. The back end unwraps it."""
    return _fresh(number)


@_in_graph
def _stacked(row: Any, length: int) -> Tensor:
    example = _fresh(row)
    return example.expand(length, *example.shape)


class _IndexingByNumbers(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            return _part(args[0], *index) if len(args) == 2 else _set_part(args[0], args[2], *index)
        return func(*args, **(kwargs or {}))


def _trace(function: Callable[..., Any], *examples: Any) -> tuple[Tensor, Any]:
    """Returns what stands for the function of the flattened arguments, and an example of its result."""
    leaves, structure = private.tree_flatten(examples)
    *arguments, tie = _open_body(*_present(leaves))
    are_numbers = [not isinstance(leaf, Tensor) for leaf in _present(leaves)]

    def call() -> Any:
        given = [x.item() if is_number else x for x, is_number in zip(arguments, are_numbers, strict=True)]
        result = function(*private.tree_unflatten(_refilled(leaves, given), structure))
        boxed = private.tree_map(lambda x: x if x is None or isinstance(x, Tensor) else _boxed(x), result)
        return boxed, [isinstance(x, Tensor) for x in _flat(result)]

    result, are_tensors = dynamo.as_subgraph(call, _IndexingByNumbers())
    returned, form = private.tree_flatten(result)
    *tensors, body = _close_body(tie, *_present(returned))
    results = [x if is_tensor else python_type(x.dtype)(0) for x, is_tensor in zip(tensors, are_tensors, strict=True)]
    return body, private.tree_unflatten(_refilled(returned, results), form)


def _present(leaves: Sequence[Any]) -> list[Any]:
    return [leaf for leaf in leaves if leaf is not None]


def _refilled(leaves: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    remaining = iter(values)
    return [None if leaf is None else next(remaining) for leaf in leaves]


def _flat(tree: Any) -> list[Any]:
    return _present(private.tree_leaves(tree))


def _emit(name: str, bodies: list[Tensor], settings: list[Any], operands: Any, example: Any) -> Any:
    leaves, structure = private.tree_flatten(example)
    results = _control_flow(name, bodies, settings, _flat(operands), _present(leaves))
    return private.tree_unflatten(_refilled(leaves, results), structure)


def _require_alike(name: str, given: Any, returned: Any) -> None:
    """Raises unless two pytrees have one structure, as the back end sees only their leaves."""
    forms = [([leaf is None for leaf in leaves], form) for leaves, form in map(private.tree_flatten, (given, returned))]
    if forms[0] != forms[1]:
        raise CarryMismatchError(f"{name} must return one structure, but there are {forms[0][1]} and {forms[1][1]}.")


def _trace_step(name: str, step: Callable[..., Any], carry: Any, *others: Any) -> tuple[Tensor, Any, Any]:
    """Traces a step that gives the next carry and one more value. Returns the body, and examples of the two."""
    body, (after, rest) = _trace(step, carry, *others)
    _require_alike(name, carry, after)
    # A number takes the type of what the body turns it into.
    leaves, structure = private.tree_flatten(carry)
    settled = [x if isinstance(x, Tensor) else y for x, y in zip(leaves, private.tree_leaves(after), strict=True)]
    if [_kind(x) for x in settled] == [_kind(x) for x in leaves]:
        return body, carry, rest
    return _trace_step(name, step, private.tree_unflatten(settled, structure), *others)


def _kind(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return "tensor"
    return "bool" if isinstance(leaf, bool) else "int" if isinstance(leaf, int) else "float"


def fori_loop(lower: Any, upper: Any, body: Callable[..., Any], init: Any) -> Any:
    step, carry, _ = _trace_step("fori_loop's body", lambda carry, i: (body(i, carry), None), init, 0)
    return _emit("fori_loop", [step], [lower, upper], init, carry)


def while_loop(cond: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
    step, carry, _ = _trace_step("while_loop's body", lambda carry: (body(carry), None), init)
    return _emit("while_loop", [_trace(cond, carry)[0], step], [], init, carry)


def scan(step: Callable[..., Any], init: Any, xs: Any, reverse: bool) -> Any:
    rows = private.tree_map(lambda x: None if x is None else x.new_zeros(x.shape[1:]), xs)
    body, carry, y = _trace_step("scan's step", step, init, rows)
    length = _flat(xs)[0].shape[0]
    ys = private.tree_map(lambda x: None if x is None else _stacked(x, length), y)
    return _emit("scan", [body], [len(_flat(init)), reverse], (init, xs), (carry, ys))


def cond(pred: Any, on_true: Callable[..., Any], on_false: Callable[..., Any], *operands: Any) -> Any:
    (first, result), (second, other) = _trace(lambda: on_true(*operands)), _trace(lambda: on_false(*operands))
    _require_alike("cond's branches", result, other)
    return _emit("cond", [first, second], [pred], (), result)


# In the back end.


def _run(name: str, bodies: Sequence[Body], settings: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    body, carry = bodies[-1], tuple(operands)
    if name == "fori_loop":
        return list(api.fori_loop(settings[0], settings[1], lambda i, carry: tuple(body(*carry, i)), carry))
    if name == "while_loop":
        return list(api.while_loop(lambda carry: bodies[0](*carry)[0], lambda carry: tuple(body(*carry)), carry))
    if name == "cond":
        return list(api.cond(settings[0], bodies[0], bodies[1]))
    count, reverse = settings

    def step(carry: tuple[Any, ...], rows: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        results = tuple(body(*carry, *rows))
        return results[:count], results[count:]

    last, ys = api.scan(step, carry[:count], carry[count:], reverse=reverse)
    return [*last, *ys]


def _run_checked(types: Sequence[tuple[torch.dtype, Sequence[int | None]]], name: str, *arguments: Any) -> Any:
    results = _run(name, *arguments)
    for result, (dtype, shape) in zip(results, types, strict=True):
        sizes_fit = len(shape) == result.ndim and all(n in (None, m) for n, m in zip(shape, result.shape, strict=True))
        if result.dtype is not dtype or not sizes_fit:
            raise UnsupportedError.at(
                f"{name} gives {type_text(result.dtype, result.shape)} where Dynamo has traced {dtype}",
                "Make the numbers that it carries tensors, or leave fullgraph out.",
            )
    return tuple(results)


def _cut_body(module: fx.GraphModule, close: fx.Node) -> None:
    """Moves what lies between two markers into a module, and makes a function of that."""
    graph, tie = module.graph, close.all_input_nodes[0]
    (opening,) = tie.all_input_nodes
    inner = fx.Graph()
    everything, given = inner.placeholder("arguments"), inner.placeholder("captured")
    copies: dict[fx.Node, fx.Node] = {opening: everything}
    captured: list[fx.Node] = []

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = inner.call_function(operator.getitem, (given, len(captured)))
            captured.append(node)
        return copies[node]

    moved, node = [opening], opening.next
    while node is not close:
        if dynamo.is_subgraph_call(node) or any(x in moved for x in node.all_input_nodes):
            moved.append(node)
            if node is not tie:
                copies[node] = inner.node_copy(node, copy_of)
        node = node.next
    inner.output(fx.map_arg(tuple(close.args[1:]), copy_of))

    function = functools.partial(_bound, fx.GraphModule(module, inner).forward)
    with graph.inserting_before(close):
        body = graph.call_function(_applied(function), (captured,))
    for user in list(close.users):
        if user.args[1] == len(close.args) - 1:
            user.replace_all_uses_with(body)
            graph.erase_node(user)
    for node in reversed([*moved, close]):
        _erase_with_readers(graph, node)


def _bound(forward: Body, captured: Sequence[Any]) -> Body:
    return lambda *arguments: forward(arguments, captured)


def _applied(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a callable in a function, as fx needs a target with a name."""

    def apply(*arguments: Any) -> Any:
        return function(*arguments)

    return apply


def _erase_with_readers(graph: fx.Graph, node: fx.Node) -> None:
    """Erases a node and its users.

    What reads a body's example results only makes other examples. A subgraph returns them too, for no one.
    """
    for user in list(node.users):
        if user.op == "output":
            user.args = fx.map_arg(user.args, lambda x: None if x is node else x)
        elif user.target in (operator.getitem, _stacked):
            _erase_with_readers(graph, user)
        else:
            raise UnsupportedError.at(f"With fullgraph=True, {user.name} cannot use a value of a body outside it")
    graph.erase_node(node)


def _calls_of(graph: fx.Graph, function: object) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target is function]


def _require(holds: Any, message: str) -> None:
    """Checks one of Dynamo's assertions, whose own form takes no recorded number."""
    if isinstance(holds, RecordedTensor):
        check(current().read(holds), OperandError, message)
    elif not holds:
        raise OperandError.at(message)


def restore_control_flow(module: fx.GraphModule) -> None:
    """Replaces the markers, in a graph of Dynamo's and in its subgraphs, by calls of our control flow."""
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            restore_control_flow(child)
    graph = module.graph
    for node in _calls_of(graph, _control_flow):
        types = dynamo.traced_types(node)
        node.target, node.args = _applied(functools.partial(_run_checked, types)), node.args[:-1]
    for node in _calls_of(graph, _open_body):
        node.args = ()
    for node in _calls_of(graph, _close_body):
        _cut_body(module, node)
    for node in _calls_of(graph, dynamo.ASSERTION):
        node.target = _require
    for node in _calls_of(graph, torch.ops.aten.sym_size.int):
        node.target = _applied(lambda x, dim: x.size(dim))
    for node in _calls_of(graph, _boxed):
        node.target = _applied(lambda number: number)
