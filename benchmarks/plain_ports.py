"""Four of the plain programs, rewritten for `fori_loop`. Each takes its original's arguments and gives its results."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_ext as tx

Carry = tuple[Any, ...]


def driven_oscillators(steps: int) -> Callable[..., Any]:
    def simulate(x: Tensor, v: Tensor, stiffness: Tensor, dt: float = 0.01) -> Carry:
        frames = x.new_empty(-(-steps // 10), len(x))

        def body(i: int, carry: Carry) -> Carry:
            x, v, t = carry
            v = v + dt * (0.5 * math.sin(1.3 * t) - 0.3 * v - stiffness * x)
            x = x + dt * v
            tx.cond(i % 10 == 0, lambda: frames.__setitem__(i // 10, x), lambda: None)
            return x, v, t + dt

        return frames, *tx.fori_loop(0, steps, body, (x, v, 0.0))[1:]

    return simulate


def advantages(steps: int) -> Callable[..., Any]:
    def estimate(
        rewards: Tensor, values: Tensor, dones: Tensor, last: Tensor, gamma: float = 0.99, lam: float = 0.95
    ) -> Carry:
        out = torch.zeros_like(rewards)

        def body(i: int, carry: Carry) -> Carry:
            (running, following), t = carry, steps - 1 - i
            alive = 1.0 - dones[t]
            out[t] = running = rewards[t] + gamma * following * alive - values[t] + gamma * lam * alive * running
            return running, values[t]

        tx.fori_loop(0, steps, body, (torch.zeros_like(last), last))
        return out, out + values

    return estimate


def thermostat(steps: int) -> Callable[..., Any]:
    def simulate(outdoors: Tensor, occupied: Tensor, room: Tensor) -> Carry:
        record = torch.empty(steps)

        def body(i: int, carry: Carry) -> Carry:
            room, heating, starts, energy = carry
            begins = ~heating & ((room < 15) | (occupied[i] & (room < 19.5)))
            heating = begins | (heating & ~((room > 21) | (~occupied[i] & (room > 17))))
            power = heating.double() * 0.8
            record[i] = room = room + 0.02 * (outdoors[i] - room) + power.float()
            return room, heating, starts + begins, energy + power / 60

        start = room, torch.tensor(False), torch.tensor(0), torch.zeros((), dtype=torch.float64)
        _, heating, starts, energy = tx.fori_loop(0, steps, body, start)
        return record, starts, energy, heating

    return simulate


def triangular_solves(steps: int) -> Callable[..., Any]:
    def solve(lower: Tensor, b: Tensor) -> Tensor:
        n, y, x = len(b), torch.zeros_like(b), torch.zeros_like(b)

        def forward(i: int, _: None) -> None:
            y[i] = (b[i] - tx.fori_loop(0, i, lambda j, total: total + lower[i, j] * y[j], torch.zeros(()))) / lower[
                i, i
            ]

        def backward(k: int, _: None) -> None:
            i = n - 1 - k
            total = tx.fori_loop(i + 1, n, lambda j, total: total + lower[j, i] * x[j], torch.zeros(()))
            x[i] = (y[i] - total) / lower[i, i]

        tx.fori_loop(0, n, forward, None)
        tx.fori_loop(0, n, backward, None)
        return x

    return solve


PORTS = {port.__name__: port for port in (driven_oscillators, advantages, thermostat, triangular_solves)}
