"""nn.RNN, nn.LSTM and nn.GRU as one loop for each layer and direction."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext import _torch_private as private
from torch_ext._dispatch.function_mode import FunctionMode
from torch_ext._ir import symbolic
from torch_ext._ops.table import Function, Rules
from torch_ext._staging.api import scan
from torch_ext._staging.iterables import SHORT
from torch_ext._tracing.dynamic_tensor import DynamicTensor
from torch_ext._tracing.recording import Recording

rules = Rules()

State = list[Tensor]  # h, and for an LSTM then c
# From the input's and the state's share of the gates, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(given: Tensor, own: Tensor, state: State) -> State:
    into, forget, candidate, out = (given + own).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + into.sigmoid() * candidate.tanh()
    return [out.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, own: Tensor, state: State) -> State:
    (reset, update, candidate), (own_reset, own_update, own_candidate) = given.chunk(3, -1), own.chunk(3, -1)
    new = (candidate + (reset + own_reset).sigmoid() * own_candidate).tanh()
    return [(state[0] - new) * (update + own_update).sigmoid() + new]


_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda given, own, _: [(given + own).tanh()],
    torch.rnn_relu: lambda given, own, _: [(given + own).relu()],
}


def _direction(
    cell: Cell, xs: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool, reverse: bool
) -> tuple[State, Tensor]:
    biases = weights[2:4] if has_biases else (None, None)

    def step(state: State, given: Tensor) -> tuple[State, Tensor]:
        state = cell(given, F.linear(state[0], weights[1], biases[1]), state)
        if len(weights) % 2:  # an LSTM's projection
            state[0] = F.linear(state[0], weights[-1])
        return state, state[0]

    return scan(step, state, F.linear(xs, weights[0], biases[0]), reverse=reverse)


def _layers(
    cell: Cell,
    xs: Tensor,
    first: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    starts, directions = [first] if isinstance(first, Tensor) else list(first), 1 + is_bidirectional
    count, finals = len(weights) // (layers * directions), []
    xs = xs.transpose(0, 1) if batch_first else xs
    for layer in range(layers):
        outputs = []
        for k in range(layer * directions, (layer + 1) * directions):
            state, ys = _direction(
                cell, xs, [x[k] for x in starts], weights[k * count : (k + 1) * count], has_biases, bool(k % directions)
            )
            finals.append(state)
            outputs.append(ys)
        xs = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        if dropout and train and layer + 1 < layers:
            xs = F.dropout(xs, dropout)
    return xs.transpose(0, 1) if batch_first else xs, *map(torch.stack, zip(*finals, strict=True))


@rules.handles(*_CELLS)
def _record(recording: Recording, func: Function, *args: Any, **kwargs: Any) -> Any:
    session = recording.session
    # A packed sequence has its batch sizes second, and so its weights one place later.
    is_padded = len(args) == 9 and isinstance(args[3], bool) and not isinstance(args[0], DynamicTensor)
    if (
        is_padded
        and not symbolic.surely_at_most(symbolic.as_symbolic(args[0].shape[int(args[8])]), SHORT)
        and session
        and not session.plan.is_minimal
        and not torch.is_autocast_enabled("cpu")
    ):
        session.has_options = True
        with FunctionMode(recording):
            return _layers(_CELLS[func], *args)
    with private.without_onednn():  # so that torch decomposes it into cells
        return func(*args, **kwargs)
