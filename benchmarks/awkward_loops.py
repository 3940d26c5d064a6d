"""More loops, in the shapes that compilers like least: odd sizes, transposed weights, n x 3, and scalars alone."""

from typing import Any

import numpy as np

from benchmarks.loops import Arrays, Workload, normal, rk4, weights, zeros


def lorenz() -> Workload:
    """Three scalars as three carries."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        x, y, z = carry
        return x + 1e-4 * 10 * (y - x), y + 1e-4 * (x * (28 - z) - y), z + 1e-4 * (x * y - 8 / 3 * z)

    return Workload(5000, body, (normal(), normal(), normal()), ())


def forced_pendulum() -> Workload:
    """Scalars through sin and tanh."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        angle, speed = carry
        speed = speed + 0.01 * (xp.row(data[0], i) - xp.sin(angle) - 0.5 * xp.tanh(speed))
        return angle + 0.01 * speed, speed

    return Workload(5000, body, (normal(), normal()), (normal(5000),))


def attractors() -> Workload:
    """1,001 Lorenz systems as an n x 3 tensor, under RK4."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        def slope(s: Any) -> Any:
            x, y, z = s[:, 0], s[:, 1], s[:, 2]
            return xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)

        return (rk4(slope, carry[0], 1e-4),)

    return Workload(500, body, (normal(1001, 3),), ())


def planets() -> Workload:
    """123 bodies that attract each other: n x n x 3."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        position, speed = carry
        apart = position[None] - position[:, None]
        square = (apart * apart).sum(-1) + 0.1
        speed = speed + 1e-4 * (apart * (data[0] / (square * xp.sqrt(square)))[:, :, None]).sum(1)
        return position + 1e-3 * speed, speed

    return Workload(200, body, (normal(123, 3), normal(123, 3)), (np.abs(normal(123)),))


def particles() -> Workload:
    """5,003 particles in a central field: a norm over rows of three."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        position, speed = carry
        speed = speed - 1e-3 * position / xp.sqrt((position * position).sum(1) + 1)[:, None] + 1e-3 * data[0]
        return position + 1e-3 * speed, speed

    return Workload(500, body, (normal(5003, 3), normal(5003, 3)), (normal(3),))


def lstm() -> Workload:
    """Batch 3 and width 100, with weights stored as nn.Linear stores them."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        (h, c), (xs, w, u, bias) = carry, data
        gates = xp.row(xs, i) @ w.T + h @ u.T + bias
        c = xp.sigmoid(gates[:, :100]) * c + xp.sigmoid(gates[:, 100:200]) * xp.tanh(gates[:, 200:300])
        return xp.sigmoid(gates[:, 300:]) * xp.tanh(c), c

    data = normal(500, 3, 37), normal(400, 37, scale=0.1), normal(400, 100, scale=0.1), normal(400)
    return Workload(500, body, (zeros(3, 100), zeros(3, 100)), data)


def power_iteration() -> Workload:
    """A 301 x 203 matrix and its transpose, each times a vector."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        v = data[0].T @ (data[0] @ carry[0])
        return (v / xp.sqrt(v @ v),)

    return Workload(300, body, (normal(203),), (np.abs(normal(301, 203)),))


def waves() -> Workload:
    """A periodic 1-D stencil over 10,007 points."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        u, before = carry
        return 1.9 * u - 0.9 * before + 0.1 * (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) - 2 * u), u

    return Workload(500, body, (normal(10007), normal(10007)), ())


def reaction() -> Workload:
    """Two species that diffuse on a periodic 131 x 97 grid."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        def spread(x: Any) -> Any:
            return xp.roll(x, 1, 0) + xp.roll(x, -1, 0) + xp.roll(x, 1, 1) + xp.roll(x, -1, 1) - 4 * x

        u, v = carry
        return u + 0.2 * spread(u) - u * v * v + 0.03 * (1 - u), v + 0.1 * spread(v) + u * v * v - 0.09 * v

    return Workload(100, body, (1 + normal(131, 97, scale=0.01), np.abs(normal(131, 97, scale=0.01))), ())


def viterbi() -> Workload:
    """The best paths through 45 states, with their back pointers."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        scores = carry[0][:, None] + data[0]
        return xp.amax(scores, 0) + xp.row(data[1], i), xp.with_row(carry[1], i, scores.argmax(0) * 1.0)

    return Workload(1000, body, (zeros(45), zeros(1000, 45)), (normal(45, 45), normal(1000, 45)), compared=1)


def k_means() -> Workload:
    """Soft assignments of 2,001 points in 5 dimensions to 7 centres."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        apart = data[0][:, None] - carry[0][None]
        share = xp.softmax(-0.1 * (apart * apart).sum(-1), 1)
        return (share.T @ data[0] / share.sum(0)[:, None] + data[1],)

    return Workload(100, body, (normal(7, 5),), (normal(2001, 5), normal(7, 5)))


def logistic() -> Workload:
    """Gradient descent on 3,001 x 19 samples, with the loss."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        error = xp.sigmoid(data[0] @ carry[0]) - data[1]
        return carry[0] - 1e-4 * (error @ data[0]), (error * error).mean()

    return Workload(300, body, (zeros(19), zeros()), (normal(3001, 19), (normal(3001) > 0).astype(np.float32)))


def many_filters() -> Workload:
    """257 covariance updates of 4 x 4: batched tiny products."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        return (data[0] @ carry[0] @ data[0].mT + data[1],)

    return Workload(300, body, (normal(257, 4, 4),), (normal(257, 4, 4, scale=0.1), normal(4, 4)))


def newton_schulz() -> Workload:
    """Orthogonalising a 150 x 150 matrix: square products whose operands all change."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        (x,) = carry
        return (1.1 * x - 0.1 * x @ (x.T @ x),)

    return Workload(30, body, (0.3 * weights(150, 150),), ())


def monte_carlo() -> Workload:
    """200,003 paths and their mean: a long sum to one number."""

    def body(xp: Any, i: Any, carry: Arrays, data: Arrays) -> Arrays:
        x = carry[0] * xp.exp(0.01 * data[0] - 0.01 * carry[1])
        return x, x.mean()

    return Workload(100, body, (np.abs(normal(200003)), zeros()), (normal(200003),))


_MAKERS = lorenz, forced_pendulum, attractors, planets, particles, lstm, power_iteration, waves, reaction, viterbi
AWKWARD = {make.__name__: make() for make in (*_MAKERS, k_means, logistic, many_filters, newton_schulz, monte_carlo)}
