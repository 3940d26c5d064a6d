"""Ten loops that people really write, each stated once for PyTorch and JAX alike.

A workload is `body(xp, i, carry, data) -> carry`, run for `steps` steps.
`xp` is `Torch` or `Jax()`; `carry` and `data` are tuples of arrays, and `data`
never changes. In a compiled loop `i` is a 0-dim tensor.

The docstrings give the sizes at scale 1. A step has about `scale` times that data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Arrays = tuple[Any, ...]


class Torch:
    """The spellings in which PyTorch and JAX differ, PyTorch's side."""

    sin, tanh, sigmoid, where = torch.sin, torch.tanh, torch.sigmoid, torch.where
    logsumexp, softmax, stack = torch.logsumexp, torch.softmax, torch.stack
    sqrt, exp, roll, amax = torch.sqrt, torch.exp, torch.roll, torch.amax

    @staticmethod
    def row(x: Tensor, i: int | Tensor) -> Tensor:
        return x[i] if isinstance(i, int) else x.index_select(0, i.reshape(1))[0]

    @staticmethod
    def with_row(x: Tensor, i: int | Tensor, value: Tensor) -> Tensor:
        index = torch.as_tensor(i).reshape(1).long()
        return x.index_copy(0, index, value[None])

    @staticmethod
    def pad(x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x, (1, 1, 1, 1))

    @staticmethod
    def gelu(x: Tensor) -> Tensor:
        return torch.nn.functional.gelu(x, approximate="tanh")

    @staticmethod
    def norm(x: Tensor) -> Tensor:
        return torch.nn.functional.layer_norm(x, x.shape[-1:])


class Jax:
    """The same, JAX's side."""

    def __init__(self) -> None:
        import jax
        import jax.numpy as jnp

        self.sin, self.tanh, self.where, self.stack = jnp.sin, jnp.tanh, jnp.where, jnp.stack
        self.sigmoid, self.softmax, self.gelu = jax.nn.sigmoid, jax.nn.softmax, jax.nn.gelu
        self.sqrt, self.exp, self.roll, self.amax = jnp.sqrt, jnp.exp, jnp.roll, jnp.amax
        self.logsumexp = jax.nn.logsumexp
        self.row = lambda x, i: x[i]
        self.with_row = lambda x, i, value: x.at[i].set(value)
        self.pad = lambda x: jnp.pad(x, 1)
        self.norm = lambda x: (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


@dataclass(frozen=True)
class Workload:
    steps: int
    body: Callable[..., Arrays]
    carry: tuple[np.ndarray, ...]
    data: tuple[np.ndarray, ...]
    compared: int | None = None  # how many leading carries can be checked against another run


_rng = np.random.default_rng(0)


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return np.asarray(_rng.standard_normal(shape) * scale, np.float32)


def weights(rows: int, columns: int) -> np.ndarray:
    return normal(rows, columns, scale=rows**-0.5)


def zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)


def side(length: int, scale: int) -> int:
    """Of a square with `scale` times the elements."""
    return round(length * scale**0.5)


def rk4(f: Callable[[Any], Any], y: Any, h: float) -> Any:
    k1 = f(y)
    k2 = f(y + 0.5 * h * k1)
    k3 = f(y + 0.5 * h * k2)
    k4 = f(y + h * k3)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def oscillator(scale: int = 1) -> Workload:
    """One Van der Pol oscillator under RK4: all overhead, almost no arithmetic."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        def slope(y: Any) -> Any:
            return xp.stack([y[1], (1 - y[0] * y[0]) * y[1] - y[0]])

        return (rk4(slope, carry[0], 1e-3),)

    start = np.array([2, 0], np.float32)
    return Workload(5000, body, (start if scale == 1 else start[:, None] + normal(2, scale, scale=0.1),), ())


def pendulums(scale: int = 1) -> Workload:
    """4,096 damped pendulums: fused elementwise work with a transcendental."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        angle, speed = carry
        speed = speed - 0.01 * (xp.sin(angle) + 0.1 * speed)
        return angle + 0.01 * speed, speed

    return Workload(1000, body, (normal(4096 * scale, scale=0.5), zeros(4096 * scale)), ())


def kalman(scale: int = 1) -> Workload:
    """An 8-state Kalman filter: many tiny matrix products."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        (x, p), (a, q, h, readings) = carry, data
        x, p = a @ x, a @ p @ a.T + q
        ph = p @ h
        gain = ph / (h @ ph + 1.0)
        return x + gain * (xp.row(readings, i) - h @ x), p - gain[:, None] * ph[None, :]

    n = side(8, scale)
    eye = np.eye(n, dtype=np.float32)
    a = (0.95 * np.linalg.qr(normal(n, n))[0]).astype(np.float32)
    return Workload(5000, body, (zeros(n), eye), (a, 0.1 * eye, normal(n), normal(5000)))


def hmm(scale: int = 1) -> Workload:
    """The forward pass of a 64-state hidden Markov model: a fused reduction."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        transition, emission = data
        alpha = xp.logsumexp(carry[0][:, None] + transition, 0) + xp.row(emission, i)
        return (alpha - alpha.max(),)

    n = side(64, scale)
    return Workload(2000, body, (zeros(n),), (normal(n, n), normal(2000, n)))


def heat(scale: int = 1) -> Workload:
    """Jacobi sweeps on a 512 x 512 plate: a stencil."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        u = xp.pad(carry[0])
        return (0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) + data[0],)

    n = side(512, scale)
    return Workload(300 // scale, body, (normal(n, n),), (normal(n, n, scale=0.01),))


def sinkhorn(scale: int = 1) -> Workload:
    """Log-domain optimal transport, 256 x 256: reductions along both axes."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        f = -xp.logsumexp(data[0] + carry[1][None, :], 1)
        return f, -xp.logsumexp(data[0] + f[:, None], 0)

    n = side(256, scale)
    return Workload(200 // scale, body, (zeros(n), zeros(n)), (normal(n, n),))


def conjugate_gradient(scale: int = 1) -> Workload:
    """CG on a dense 512 x 512 system: a matrix-vector product and dot products.

    All but the solution converges to noise.
    """

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        x, r, p, rr = carry
        ap = data[0] @ p
        step = rr / (p @ ap)
        r = r - step * ap
        rr_next = r @ r
        return x + step * p, r, r + rr_next / rr * p, rr_next

    n = side(512, scale)
    m, b = weights(n, n), normal(n)
    a = m @ m.T + 0.01 * np.eye(n, dtype=np.float32)
    return Workload(200, body, (zeros(n), b, b, np.asarray(b @ b)), (a,), compared=1)


def gru(scale: int = 1) -> Workload:
    """A GRU, batch 8 and width 256: thin products with weights that never change."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        (h,), (xs, w, u) = carry, data
        a, b = xp.row(xs, i) @ w, h @ u
        reset = xp.sigmoid(a[:, :256] + b[:, :256])
        keep = xp.sigmoid(a[:, 256:512] + b[:, 256:512])
        return (keep * h + (1 - keep) * xp.tanh(a[:, 512:] + reset * b[:, 512:]),)

    steps, batch = 500 // scale, 8 * scale
    return Workload(steps, body, (zeros(batch, 256),), (normal(steps, batch, 64), weights(64, 768), weights(256, 768)))


def sgd(scale: int = 1) -> Workload:
    """Training a two-layer network, batch 32: the weights are the carry."""
    batch = 32 * scale

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        w1, w2 = carry
        x, y = xp.row(data[0], i), xp.row(data[1], i)
        h = xp.tanh(x @ w1)
        error = (h @ w2 - y) / batch
        back = (error @ w2.T) * (1 - h * h)
        return w1 - 0.01 * (x.T @ back), w2 - 0.01 * (h.T @ error)

    return Workload(500, body, (weights(64, 128), weights(128, 16)), (normal(500, batch, 64), normal(500, batch, 16)))


def decode(scale: int = 1) -> Workload:
    """Two transformer layers of width 256 over a key-value cache, a position a step."""
    heads = side(4, scale)
    steps, width = 128, 64 * heads

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        inputs, positions, *layers = data
        x, caches = xp.row(inputs, i) + xp.tanh(carry[0]), []
        for layer in range(2):
            w_qkv, w_out, w_up, w_down = layers[4 * layer : 4 * layer + 4]
            q, k, v = (xp.norm(x) @ w_qkv).reshape(3, heads, -1)
            keys = xp.with_row(carry[1 + 2 * layer], i, k)
            values = xp.with_row(carry[2 + 2 * layer], i, v)
            scores = xp.where(positions[:, None] <= i, (keys * q).sum(-1) / 8, -1e9)
            x = x + (xp.softmax(scores, 0)[:, :, None] * values).sum(0).reshape(-1) @ w_out
            x = x + xp.gelu(xp.norm(x) @ w_up) @ w_down
            caches += [keys, values]
        return (0.1 * x, *caches)

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] * 2
    data = (normal(steps, width), np.arange(steps, dtype=np.int32), *(weights(*shape) for shape in shapes))
    return Workload(steps, body, (zeros(width), *(zeros(steps, heads, width // heads) for _ in range(4))), data)


MAKERS = oscillator, pendulums, kalman, hmm, heat, sinkhorn, conjugate_gradient, gru, sgd, decode
WORKLOADS = {make.__name__: make() for make in MAKERS}
