"""Gives a composite's signature its decomposition and its lowering, and records one use of it."""

import hashlib
import itertools
import re
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch_ext import _torch_private as private
from torch_ext._base import counters
from torch_ext._base.errors import CompositeError
from torch_ext._base.options import current_options
from torch_ext._control.leaves import LeafType
from torch_ext._ir import symbolic
from torch_ext._ir.array import Array, graph
from torch_ext._library.attributes import mlir_text
from torch_ext._library.bodies import Body, Call, record_body
from torch_ext._library.registry import Definition, Offer, registry
from torch_ext._ops.random import fresh_key

_MAX_SIGNATURES = 4096


class _Signature:
    """A use of a composite, which equals every other with the same types and attributes."""

    def __init__(self, definition: Definition, call: Call) -> None:
        self.definition = definition
        self.call = call
        # A body's guards belong to the recording that it was made in.
        self.symbols = symbolic.state.symbols or None
        operands = private.tree_unflatten([str(kind) for kind in call.kinds], call.structure)
        self.text = repr(
            (definition.name, definition.version, operands, sorted(call.attributes.items()), private.dtype_settings())
        )

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Signature)
            and (other.text, other.symbols) == (self.text, self.symbols)
            and other.definition is self.definition
        )

    @property
    def symbol(self) -> str:
        """Returns a readable name that ends in a hash of the whole signature."""
        types = "".join(
            "_" + re.sub(r"\W+", "x", str(kind)).rstrip("x")
            for kind in self.call.kinds[:4]
            if kind and not kind.is_number
        )
        digest = hashlib.sha256(self.text.encode(errors="backslashreplace")).hexdigest()[:20]
        return f"{self.definition.name}.v{self.definition.version}{types}_{digest}"


class _Resolved(NamedTuple):
    bodies: list[Body]  # the decomposition, and perhaps a lowering
    dictionary: str  # its attributes, in MLIR's syntax
    symbol: str
    lowered_for: str  # a back end, if the second body is a lowering
    choice: str


class _InProgress(threading.local):
    def __init__(self) -> None:
        self.decomposing: set[Hashable] = set()
        self.lowering: set[str] = set()


_in_progress = _InProgress()


@symbolic.cached(_MAX_SIGNATURES)
def _decomposition(signature: _Signature, takes_seed: bool) -> Body:
    name = signature.definition.name
    if signature in _in_progress.decomposing:
        raise CompositeError.at(f"The decomposition of {name} uses {name} itself, with the same signature")
    _in_progress.decomposing.add(signature)
    try:
        body = record_body(
            f"The decomposition of {name}", signature.definition.body, signature.call, takes_seed=takes_seed
        )
    finally:
        _in_progress.decomposing.discard(signature)
    if body is None:
        raise CompositeError.at(f"The decomposition of {name} returns NotImplemented, which only a lowering may")
    return body


def _best_lowering(signature: _Signature, offers: Sequence[Offer], decomposition: Body) -> tuple[Offer, Body] | None:
    name = signature.definition.name
    for _, equals in itertools.groupby(
        sorted(offers, key=lambda offer: -offer.priority), key=lambda offer: offer.priority
    ):
        tried = [
            (
                offer,
                record_body(
                    f"The lowering {offer} of {name}", offer.function, signature.call, takes_seed=decomposition.draws
                ),
            )
            for offer in equals
        ]
        accepting = [(offer, body) for offer, body in tried if body is not None]
        if len(accepting) > 1:
            raise CompositeError.at(
                f"There is a tie between lowerings of {name}: {accepting[0][0]} and {accepting[1][0]} both accept",
                "Give one a higher priority, or let one return NotImplemented.",
            )
        for offer, body in accepting:
            if not body.same_result_as(decomposition):
                raise CompositeError.at(
                    f"The lowering {offer} of {name} returns other types than its decomposition",
                    f"  the lowering returns {body.result}",
                    f"  the decomposition returns {decomposition.result}",
                )
            return offer, body
    return None


@symbolic.cached(_MAX_SIGNATURES)
def _resolve(signature: _Signature, backend: str, offers: tuple[Offer, ...]) -> _Resolved:
    definition, decomposition = signature.definition, _decomposition(signature, False)
    outer, _in_progress.lowering = _in_progress.lowering, _in_progress.lowering | {definition.name}
    try:
        best = _best_lowering(signature, offers, decomposition)
    finally:
        _in_progress.lowering = outer
    bodies = (
        [decomposition]
        if best is None
        else [_decomposition(signature, best[1].draws and not decomposition.draws), best[1]]
    )
    choice = f"{definition.name} on {backend}: {best[0] if best else 'its decomposition'}"
    return _Resolved(bodies, mlir_text(signature.call.attributes), signature.symbol, backend if best else "", choice)


def record_use(definition: Definition, call: Call, operands: Sequence[Array]) -> tuple[Body, list[Array]]:
    """Returns the decomposition, which has the form of the result, and the results."""
    backend = current_options().backend
    # A lowering may fall back on the op that it lowers.
    offers = () if definition.name in _in_progress.lowering else registry.offers[definition.name, backend]
    bodies, dictionary, symbol, lowered_for, choice = _resolve(_Signature(definition, call), backend, offers)
    counters.count("composites", choice)
    values = [operand.value for operand in [*operands, *([fresh_key()] if bodies[0].draws else [])]]
    results = graph.builder.composite(
        values,
        definition.name,
        definition.version,
        dictionary,
        symbol,
        bool(definition.side_effect),
        lowered_for,
        [body.computation for body in bodies],
    )
    return bodies[0], [Array.of(result) for result in results]


def record_on_arrays(definition: Definition, operands: Sequence[Array | None], **attributes: Any) -> list[Array]:
    """Records a use of a composite from the lowering of an ATen op."""
    kinds = tuple(None if x is None else LeafType(x.dtype, x.shape) for x in operands)
    call = Call(private.tree_flatten((tuple(operands), {}))[1], kinds, attributes)
    return record_use(definition, call, [operand for operand in operands if operand is not None])[1]
