"""The functions of `by_elements` for `jax.jit`, each with as few steps as its dependences allow."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax, ops


def _repeat(steps: Any, step: Any, carry: Any) -> Any:
    return lax.fori_loop(0, steps, lambda _, state: step(state), carry)


def _near(u: Array) -> Array:
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def _near_3d(u: Array) -> Array:
    near = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    return near + (u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2])


def gemm(c: Array, a: Array, b: Array) -> Array:
    return lax.fori_loop(0, a.shape[1], lambda k, c: c + jnp.outer(1.5 * a[:, k], b[k]), 1.2 * c)


def covariance(out: Array, data: Array) -> Array:
    total = lax.scan(lambda total, row: (total + jnp.outer(row, row), None), jnp.zeros_like(out), data)[0]
    return jnp.triu(total) / (len(data) - 1) + jnp.tril(out, -1)


def lu(a: Array) -> Array:
    def eliminate(k: Array, a: Array) -> Array:
        is_later = jnp.arange(len(a)) > k
        factors = jnp.where(is_later, a[:, k] / a[k, k], 0)
        return (
            (a - jnp.outer(factors, jnp.where(is_later, a[k], 0))).at[:, k].set(jnp.where(is_later, factors, a[:, k]))
        )

    return lax.fori_loop(0, len(a), eliminate, a)


def cholesky(a: Array) -> Array:
    def column(j: Array, a: Array) -> Array:
        positions = jnp.arange(len(a))
        rest = a[:, j] - a @ jnp.where(positions < j, a[j], 0)
        return a.at[:, j].set(jnp.where(positions >= j, rest / jnp.sqrt(rest[j]), a[:, j]))

    return lax.fori_loop(0, len(a), column, a)


cholesky_by_columns = cholesky


def forward_substitution(x: Array, lower: Array, b: Array) -> Array:
    return lax.fori_loop(0, len(x), lambda i, x: x.at[i].set((b[i] - lower[i] @ x) / lower[i, i]), jnp.zeros_like(x))


def gram_schmidt(q: Array, r: Array, a: Array) -> Array:
    def column(k: Array, state: Any) -> Any:
        q, a = state
        unit = a[:, k] / jnp.linalg.norm(a[:, k])
        return q.at[:, k].set(unit), a - jnp.outer(unit, unit @ a)

    return lax.fori_loop(0, a.shape[1], column, (q, a))[0]


def durbin(y: Array, r: Array) -> Array:
    def step(k: Array, state: Any) -> Any:
        y, alpha, beta = state
        beta *= 1.0 - alpha * alpha
        is_earlier = jnp.arange(len(r)) < k
        turned = jnp.where(is_earlier, jnp.roll(y[::-1], k), 0)
        alpha = -(r[k] + r @ turned) / beta
        return (y + alpha * turned).at[k].set(alpha), alpha, beta

    return lax.fori_loop(1, len(r), step, (y.at[0].set(-r[0]), -r[0], 1.0))[0]


def floyd_warshall(path: Array) -> Array:
    return lax.fori_loop(0, len(path), lambda k, path: jnp.minimum(path, path[:, k, None] + path[k]), path)


def nussinov(table: Array, bases: Array) -> Array:
    n = len(bases)

    def row(count: Array, table: Array) -> Array:
        i, positions = n - 2 - count, jnp.arange(n)

        def cell(j: Array, table: Array) -> Array:
            paired = jnp.where(i < j - 1, table[i + 1, j - 1] + (bases[i] + bases[j] == 3), 0)
            splits = jnp.where((positions > i) & (positions < j), table[i] + jnp.roll(table[:, j], -1), 0)
            return table.at[i, j].set(jnp.array([table[i, j - 1], table[i + 1, j], paired, splits.max()]).max())

        return lax.fori_loop(i + 1, n, cell, table)

    return lax.fori_loop(0, n - 1, row, table)


def knapsack(best: Array, weights: Array, values: Array) -> Array:
    def add(row: Array, item: Any) -> Any:
        row = jnp.where(item[0] <= jnp.arange(len(row)), jnp.maximum(row, jnp.roll(row, item[0]) + item[1]), row)
        return row, row

    return best.at[1:].set(lax.scan(add, best[0], (weights, values))[1])


def edit_distance(table: Array, first: Array, second: Array) -> Array:
    def row(above: Array, item: Any) -> Any:
        def cell(left: Array, best: Array) -> Any:
            return (jnp.minimum(left + 1, best),) * 2

        start, letter = item
        rest = lax.scan(cell, start, jnp.minimum(above[1:] + 1, above[:-1] + (letter != second)))[1]
        return (jnp.concatenate([start[None], rest]),) * 2

    return table.at[1:].set(lax.scan(row, table[0], (table[1:, 0], first))[1])


def gauss_seidel(u: Array, steps: int) -> Array:
    def row(i: Array, u: Array) -> Array:
        def cell(left: Array, others: Array) -> Any:
            return ((left + others) / 9.0,) * 2

        around = u[i - 1] + u[i + 1]
        others = around[:-2] + around[1:-1] + around[2:] + u[i, 1:-1] + u[i, 2:]
        return u.at[i, 1:-1].set(lax.scan(cell, u[i, 0], others)[1])

    return _repeat(steps, lambda u: lax.fori_loop(1, len(u) - 1, row, u), u)


def adi(u: Array, v: Array, p: Array, q: Array, steps: int) -> Array:
    def sweep(known: Array, sought: Array) -> Array:
        def down(state: Any, row: Array) -> Any:
            pivot = 2.0 - 0.5 * state[0]
            return ((0.5 / pivot, (0.25 * (row[:-2] + row[2:]) + 0.5 * (row[1:-1] + state[1])) / pivot),) * 2

        factors = lax.scan(down, (p[1:-1, 0], q[1:-1, 0]), known[1:-1])[1]
        rows = lax.scan(lambda below, f: (f[0] * below + f[1],) * 2, sought[-1, 1:-1], factors, reverse=True)[1]
        return sought.at[1:-1, 1:-1].set(rows)

    def step(state: Any) -> Any:
        v = sweep(*state)
        return sweep(v.T, state[0].T).T, v

    return _repeat(steps, step, (u, v))[0]


def jacobi_1d(a: Array, b: Array, steps: int) -> Array:
    def sweep(a: Array, b: Array) -> Any:
        return b.at[1:-1].set(0.33333 * (a[:-2] + a[1:-1] + a[2:])), a

    return _repeat(steps, lambda state: sweep(*sweep(*state)), (a, b))[0]


def jacobi_2d(a: Array, b: Array, steps: int) -> Array:
    def sweep(a: Array, b: Array) -> Any:
        return b.at[1:-1, 1:-1].set(0.2 * (a[1:-1, 1:-1] + _near(a))), a

    return _repeat(steps, lambda state: sweep(*sweep(*state)), (a, b))[0]


def heat_3d(a: Array, b: Array, steps: int) -> Array:
    def sweep(a: Array, b: Array) -> Any:
        return b.at[1:-1, 1:-1, 1:-1].set(0.125 * _near_3d(a) + 0.25 * a[1:-1, 1:-1, 1:-1]), a

    return _repeat(steps // 2, lambda state: sweep(*sweep(*state)), (a, b))[0]


def fdtd(ex: Array, ey: Array, hz: Array, source: Array) -> Array:
    def step(state: Any, value: Array) -> Any:
        ex, ey, hz = state
        ey = ey.at[0].set(value).at[1:].add(-0.5 * (hz[1:] - hz[:-1]))
        ex = ex.at[:, 1:].add(-0.5 * (hz[:, 1:] - hz[:, :-1]))
        return (ex, ey, hz.at[:-1, :-1].add(-0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1]))), None

    return lax.scan(step, (ex, ey, hz), source)[0][2]


def cavity_flow(stream: Array, vorticity: Array, steps: int) -> Array:
    def step(state: Any) -> Any:
        s, w = state
        s = _repeat(20, lambda s: s.at[1:-1, 1:-1].set(0.25 * (_near(s) + w[1:-1, 1:-1])), s)
        old = w.at[0].set(-2.0 * s[1]).at[-1].set(-2.0 * s[-2] - 1.0)
        old = old.at[:, 0].set(-2.0 * s[:, 1]).at[:, -1].set(-2.0 * s[:, -2])
        along = (s[2:, 1:-1] - s[:-2, 1:-1]) * (old[1:-1, 2:] - old[1:-1, :-2])
        across = (s[1:-1, 2:] - s[1:-1, :-2]) * (old[2:, 1:-1] - old[:-2, 1:-1])
        return s, old.at[1:-1, 1:-1].set(0.6 * old[1:-1, 1:-1] + 0.1 * _near(old) + 0.005 * (across - along))

    return _repeat(steps, step, (stream, vorticity))[1]


def sparse_rows(y: Array, starts: Array, columns: Array, values: Array, x: Array) -> Array:
    rows = jnp.repeat(jnp.arange(len(y)), jnp.diff(starts), total_repeat_length=len(values))
    return ops.segment_sum(values * x[columns], rows, len(y), indices_are_sorted=True)


def lorenz_ensemble(states: Array, rho: Array, steps: int) -> Array:
    def step(state: Any) -> Any:
        x, y, z = state
        return x + 0.002 * (10.0 * (y - x)), y + 0.002 * (x * (rho - z) - y), z + 0.002 * (x * y - 2.5 * z)

    return jnp.stack(_repeat(steps, step, tuple(states.T)), -1)


def recursive_filter(out: Array, signal: Array) -> Array:
    def step(state: Any, x: Array) -> Any:
        y = 0.2 * x + state[0]
        return (0.4 * x + 0.37 * y + state[1], 0.2 * x - 0.2 * y), y

    return lax.scan(step, (jnp.zeros_like(signal[0]),) * 2, signal)[1]


def wave_3d(now: Array, before: Array, steps: int) -> Array:
    inner = (slice(1, -1),) * 3

    def sweep(now: Array, before: Array) -> Any:
        return before.at[inner].set(1.4 * now[inner] - before[inner] + 0.1 * _near_3d(now)), now

    return _repeat(steps // 2, lambda state: sweep(*sweep(*state)), (now, before))[0]


def page_rank(rank: Array, sources: Array, targets: Array, share: Array, steps: int) -> Array:
    def step(rank: Array) -> Array:
        return 0.15 / len(rank) + 0.85 * jnp.zeros_like(rank).at[targets].add((rank * share)[sources])

    return _repeat(steps, step, rank)


def kalman(mean: Array, spread: Array, motion: Array, sensor: Array, readings: Array) -> Array:
    def step(state: Any, reading: Array) -> Any:
        mean, spread = motion @ state[0], motion @ state[1] @ motion.T + 0.01 * jnp.eye(len(motion))
        seen = sensor @ spread
        gain = jnp.linalg.solve(seen @ sensor.T + 0.1 * jnp.eye(len(sensor)), seen).T
        return (mean + gain @ (reading - sensor @ mean), spread - gain @ seen), None

    return lax.scan(step, (mean, spread), readings)[0][0]


def escape_times(counts: Array, real: Array, imaginary: Array, steps: int) -> Array:
    def active(state: Any) -> Array:
        counts, x, y = state
        return (counts < steps) & (x * x + y * y <= 4.0)

    def step(state: Any) -> Any:
        (counts, x, y), mask = state, active(state)
        return counts + mask, jnp.where(mask, x * x - y * y + real, x), jnp.where(mask, 2.0 * x * y + imaginary, y)

    return lax.while_loop(lambda state: active(state).any(), step, (counts, 0 * real, 0 * real))[0]


def elman(hidden: Array, inputs: Array, input_weights: Array, hidden_weights: Array) -> Array:
    return lax.scan(lambda h, x: (jnp.tanh(x @ input_weights + h @ hidden_weights), None), hidden, inputs)[0]


def gravity(positions: Array, velocities: Array, steps: int) -> Array:
    def step(state: Any) -> Any:
        gaps = state[0].T[:, None] - state[0].T[:, :, None]
        squared = gaps[0] ** 2 + gaps[1] ** 2 + gaps[2] ** 2 + 0.1
        velocities = state[1] + 0.001 * (gaps * (1.0 / (squared * jnp.sqrt(squared)))).sum(2).T
        return state[0] + 0.001 * velocities, velocities

    return _repeat(steps, step, (positions, velocities))[0]
