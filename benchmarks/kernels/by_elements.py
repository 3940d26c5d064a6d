"""Loops over single elements. Numba compiles them all, and torch_ext those that `by_slices` does not restate.

`prange` marks the loop that Numba may divide among threads. For Python and torch_ext it is `range`.
"""

import math
from typing import Any

import numpy as np

Array = Any  # a tensor, or NumPy's array
prange = range


def gemm(c: Array, a: Array, b: Array) -> Array:
    for i in prange(a.shape[0]):
        for j in range(b.shape[1]):
            c[i, j] *= 1.2
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += 1.5 * a[i, k] * b[k, j]
    return c


def covariance(out: Array, data: Array) -> Array:
    rows, columns = data.shape
    for i in prange(columns):
        for j in range(i, columns):
            total = 0.0
            for k in range(rows):
                total += data[k, i] * data[k, j]
            out[i, j] = total / (rows - 1)
    return out


def lu(a: Array) -> Array:
    n = a.shape[0]
    for i in range(n):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[k, j]
            a[i, j] /= a[j, j]
        for j in range(i, n):
            for k in range(i):
                a[i, j] -= a[i, k] * a[k, j]
    return a


def cholesky(a: Array) -> Array:
    for i in range(a.shape[0]):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] /= a[j, j]
        for k in range(i):
            a[i, i] -= a[i, k] * a[i, k]
        a[i, i] = math.sqrt(a[i, i])
    return a


def cholesky_by_columns(a: Array) -> Array:
    n = a.shape[0]
    for j in range(n):
        total = a[j, j]
        for k in range(j):
            total -= a[j, k] * a[j, k]
        a[j, j] = math.sqrt(total)
        for i in prange(j + 1, n):
            rest = a[i, j]
            for k in range(j):
                rest -= a[i, k] * a[j, k]
            a[i, j] = rest / a[j, j]
    return a


def forward_substitution(x: Array, lower: Array, b: Array) -> Array:
    for i in range(x.shape[0]):
        total = b[i]
        for j in range(i):
            total = total - lower[i, j] * x[j]
        x[i] = total / lower[i, i]
    return x


def gram_schmidt(q: Array, r: Array, a: Array) -> Array:
    rows, columns = a.shape
    for k in range(columns):
        norm = 0.0
        for i in range(rows):
            norm += a[i, k] * a[i, k]
        r[k, k] = math.sqrt(norm)
        for i in range(rows):
            q[i, k] = a[i, k] / r[k, k]
        for j in prange(k + 1, columns):
            total = 0.0
            for i in range(rows):
                total += q[i, k] * a[i, j]
            r[k, j] = total
            for i in range(rows):
                a[i, j] -= q[i, k] * total
    return q


def durbin(y: Array, r: Array) -> Array:
    scratch = np.empty_like(y)
    y[0], alpha, beta = -r[0], -r[0], 1.0
    for k in range(1, r.shape[0]):
        beta *= 1.0 - alpha * alpha
        total = 0.0
        for i in range(k):
            total += r[k - i - 1] * y[i]
        alpha = -(r[k] + total) / beta
        for i in range(k):
            scratch[i] = y[i] + alpha * y[k - i - 1]
        for i in range(k):
            y[i] = scratch[i]
        y[k] = alpha
    return y


def floyd_warshall(path: Array) -> Array:
    n = path.shape[0]
    for k in range(n):
        for i in range(n):
            for j in range(n):
                path[i, j] = min(path[i, j], path[i, k] + path[k, j])
    return path


def nussinov(table: Array, bases: Array) -> Array:
    n = bases.shape[0]
    for i in range(n - 2, -1, -1):
        for j in range(i + 1, n):
            best = max(table[i, j - 1], table[i + 1, j])
            if i < j - 1:
                best = max(best, table[i + 1, j - 1] + (1.0 if bases[i] + bases[j] == 3 else 0.0))
            for k in range(i + 1, j):
                best = max(best, table[i, k] + table[k + 1, j])
            table[i, j] = best
    return table


def knapsack(best: Array, weights: Array, values: Array) -> Array:
    for i in range(weights.shape[0]):
        for room in range(best.shape[1]):
            if weights[i] <= room:
                best[i + 1, room] = max(best[i, room], best[i, room - weights[i]] + values[i])
            else:
                best[i + 1, room] = best[i, room]
    return best


def edit_distance(table: Array, first: Array, second: Array) -> Array:
    for i in range(1, first.shape[0] + 1):
        for j in range(1, second.shape[0] + 1):
            cost = 0 if first[i - 1] == second[j - 1] else 1
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, table[i - 1, j - 1] + cost)
    return table


def gauss_seidel(u: Array, steps: int) -> Array:
    n = u.shape[0]
    for _ in range(steps):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                above = u[i - 1, j - 1] + u[i - 1, j] + u[i - 1, j + 1]
                u[i, j] = (
                    above + u[i, j - 1] + u[i, j] + u[i, j + 1] + u[i + 1, j - 1] + u[i + 1, j] + u[i + 1, j + 1]
                ) / 9.0
    return u


def adi(u: Array, v: Array, p: Array, q: Array, steps: int) -> Array:
    n = u.shape[0]
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                pivot = 2.0 - 0.5 * p[i, j - 1]
                p[i, j] = 0.5 / pivot
                q[i, j] = (0.25 * (u[j, i - 1] + u[j, i + 1]) + 0.5 * (u[j, i] + q[i, j - 1])) / pivot
            for j in range(n - 2, 0, -1):
                v[j, i] = p[i, j] * v[j + 1, i] + q[i, j]
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                pivot = 2.0 - 0.5 * p[i, j - 1]
                p[i, j] = 0.5 / pivot
                q[i, j] = (0.25 * (v[i - 1, j] + v[i + 1, j]) + 0.5 * (v[i, j] + q[i, j - 1])) / pivot
            for j in range(n - 2, 0, -1):
                u[i, j] = p[i, j] * u[i, j + 1] + q[i, j]
    return u


def jacobi_1d(a: Array, b: Array, steps: int) -> Array:
    for _ in range(steps):
        for i in prange(1, a.shape[0] - 1):
            b[i] = 0.33333 * (a[i - 1] + a[i] + a[i + 1])
        for i in prange(1, a.shape[0] - 1):
            a[i] = 0.33333 * (b[i - 1] + b[i] + b[i + 1])
    return a


def jacobi_2d(a: Array, b: Array, steps: int) -> Array:
    n = a.shape[0]
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                b[i, j] = 0.2 * (a[i, j] + a[i, j - 1] + a[i, j + 1] + a[i + 1, j] + a[i - 1, j])
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                a[i, j] = 0.2 * (b[i, j] + b[i, j - 1] + b[i, j + 1] + b[i + 1, j] + b[i - 1, j])
    return a


def heat_3d(a: Array, b: Array, steps: int) -> Array:
    n = a.shape[0]
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    near = a[i + 1, j, k] + a[i - 1, j, k] + a[i, j + 1, k] + a[i, j - 1, k]
                    b[i, j, k] = 0.125 * (near + a[i, j, k + 1] + a[i, j, k - 1]) + 0.25 * a[i, j, k]
        a, b = b, a
    return a


def fdtd(ex: Array, ey: Array, hz: Array, source: Array) -> Array:
    n = hz.shape[0]
    for t in range(source.shape[0]):
        for j in range(n):
            ey[0, j] = source[t]
        for i in prange(1, n):
            for j in range(n):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
        for i in prange(n):
            for j in range(1, n):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
        for i in prange(n - 1):
            for j in range(n - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])
    return hz


def cavity_flow(stream: Array, vorticity: Array, steps: int) -> Array:
    n = stream.shape[0]
    old = np.empty_like(stream)
    for _ in range(steps):
        for _ in range(20):
            old[:] = stream
            for i in prange(1, n - 1):
                for j in range(1, n - 1):
                    near = old[i + 1, j] + old[i - 1, j] + old[i, j + 1] + old[i, j - 1]
                    stream[i, j] = 0.25 * (near + vorticity[i, j])
        for j in range(n):
            vorticity[0, j] = -2.0 * stream[1, j]
            vorticity[n - 1, j] = -2.0 * stream[n - 2, j] - 1.0
        for i in range(n):
            vorticity[i, 0] = -2.0 * stream[i, 1]
            vorticity[i, n - 1] = -2.0 * stream[i, n - 2]
        old[:] = vorticity
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                along = (stream[i + 1, j] - stream[i - 1, j]) * (old[i, j + 1] - old[i, j - 1])
                across = (stream[i, j + 1] - stream[i, j - 1]) * (old[i + 1, j] - old[i - 1, j])
                near = old[i + 1, j] + old[i - 1, j] + old[i, j + 1] + old[i, j - 1]
                vorticity[i, j] = 0.6 * old[i, j] + 0.1 * near + 0.005 * (across - along)
    return vorticity


def sparse_rows(y: Array, starts: Array, columns: Array, values: Array, x: Array) -> Array:
    for i in prange(y.shape[0]):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        y[i] = total
    return y


def lorenz_ensemble(states: Array, rho: Array, steps: int) -> Array:
    for n in prange(states.shape[0]):
        x, y, z = states[n, 0], states[n, 1], states[n, 2]
        for _ in range(steps):
            x, y, z = x + 0.002 * (10.0 * (y - x)), y + 0.002 * (x * (rho[n] - z) - y), z + 0.002 * (x * y - 2.5 * z)
        states[n, 0], states[n, 1], states[n, 2] = x, y, z
    return states


def recursive_filter(out: Array, signal: Array) -> Array:
    channels = signal.shape[1]
    for block in prange(2):
        begin, end = block * channels // 2, (block + 1) * channels // 2
        first, second = np.zeros(end - begin, signal.dtype), np.zeros(end - begin, signal.dtype)
        for t in range(signal.shape[0]):
            row, result = signal[t, begin:end], out[t, begin:end]
            for c in range(end - begin):
                y = np.float32(0.2) * row[c] + first[c]
                first[c] = np.float32(0.4) * row[c] + np.float32(0.37) * y + second[c]
                second[c] = np.float32(0.2) * row[c] - np.float32(0.2) * y
                result[c] = y
    return out


def wave_3d(now: Array, before: Array, steps: int) -> Array:
    n = now.shape[0]
    for _ in range(steps):
        for i in prange(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    near = now[i + 1, j, k] + now[i - 1, j, k] + now[i, j + 1, k] + now[i, j - 1, k]
                    near += now[i, j, k + 1] + now[i, j, k - 1]
                    before[i, j, k] = np.float32(1.4) * now[i, j, k] - before[i, j, k] + np.float32(0.1) * near
        now, before = before, now
    return now


def page_rank(rank: Array, sources: Array, targets: Array, share: Array, steps: int) -> Array:
    for _ in range(steps):
        given = rank * share
        rank = np.zeros_like(rank)
        for edge in range(sources.shape[0]):
            rank[targets[edge]] += given[sources[edge]]
        rank = 0.15 / rank.shape[0] + 0.85 * rank
    return rank


def kalman(mean: Array, spread: Array, motion: Array, sensor: Array, readings: Array) -> Array:
    for t in range(readings.shape[0]):
        mean = motion @ mean
        spread = motion @ spread @ motion.T + 0.01 * np.eye(mean.shape[0])
        seen = sensor @ spread
        gain = np.linalg.solve(seen @ sensor.T + 0.1 * np.eye(sensor.shape[0]), seen).T
        mean = mean + gain @ (readings[t] - sensor @ mean)
        spread = spread - gain @ seen
    return mean


def escape_times(counts: Array, real: Array, imaginary: Array, steps: int) -> Array:
    for n in prange(real.shape[0]):
        x = y = 0.0
        while counts[n] < steps and x * x + y * y <= 4.0:
            x, y = x * x - y * y + real[n], 2.0 * x * y + imaginary[n]
            counts[n] += 1
    return counts


def elman(hidden: Array, inputs: Array, input_weights: Array, hidden_weights: Array) -> Array:
    for t in range(inputs.shape[0]):
        hidden = np.tanh(inputs[t] @ input_weights + hidden @ hidden_weights)
    return hidden


def gravity(positions: Array, velocities: Array, steps: int) -> Array:
    n = positions.shape[0]
    for _ in range(steps):
        for i in prange(n):
            ax = ay = az = 0.0
            for j in range(n):
                dx, dy = positions[j, 0] - positions[i, 0], positions[j, 1] - positions[i, 1]
                dz = positions[j, 2] - positions[i, 2]
                squared = dx * dx + dy * dy + dz * dz + 0.1
                weight = 1.0 / (squared * math.sqrt(squared))
                ax, ay, az = ax + weight * dx, ay + weight * dy, az + weight * dz
            velocities[i, 0] += 0.001 * ax
            velocities[i, 1] += 0.001 * ay
            velocities[i, 2] += 0.001 * az
        positions += 0.001 * velocities
    return positions
