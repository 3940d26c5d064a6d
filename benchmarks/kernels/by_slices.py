"""Functions of `by_elements` as users of torch write them: with slices and whole tensors."""

import torch
from torch import Tensor


def lu(a: Tensor) -> Tensor:
    n = a.shape[0]
    for i in range(n):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, n):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return a


def cholesky(a: Tensor) -> Tensor:
    for i in range(a.shape[0]):
        for j in range(i):
            a[i, j] -= torch.dot(a[i, :j], a[j, :j])
            a[i, j] /= a[j, j]
        a[i, i] = torch.sqrt(a[i, i] - torch.dot(a[i, :i], a[i, :i]))
    return a


def cholesky_by_columns(a: Tensor) -> Tensor:
    for j in range(a.shape[0]):
        a[j, j] = (a[j, j] - a[j, :j] @ a[j, :j]).sqrt()
        a[j + 1 :, j] = (a[j + 1 :, j] - a[j + 1 :, :j] @ a[j, :j]) / a[j, j]
    return a


def forward_substitution(x: Tensor, lower: Tensor, b: Tensor) -> Tensor:
    for i in range(x.shape[0]):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def gram_schmidt(q: Tensor, r: Tensor, a: Tensor) -> Tensor:
    for k in range(a.shape[1]):
        r[k, k] = torch.dot(a[:, k], a[:, k]).sqrt()
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = torch.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return q


def durbin(y: Tensor, r: Tensor) -> Tensor:
    y[0], alpha, beta = -r[0], -r[0], 1.0
    for k in range(1, r.shape[0]):
        beta = beta * (1.0 - alpha * alpha)
        alpha = -(r[k] + torch.dot(r[:k].flip(0), y[:k])) / beta
        y[:k] += alpha * y[:k].flip(0)
        y[k] = alpha
    return y


def floyd_warshall(path: Tensor) -> Tensor:
    for k in range(path.shape[0]):
        path[:] = torch.minimum(path, path[:, k, None] + path[k])
    return path


def adi(u: Tensor, v: Tensor, p: Tensor, q: Tensor, steps: int) -> Tensor:
    n = u.shape[0]
    for _ in range(steps):
        for j in range(1, n - 1):
            pivot = 2.0 - 0.5 * p[1:-1, j - 1]
            p[1:-1, j] = 0.5 / pivot
            q[1:-1, j] = (0.25 * (u[j, :-2] + u[j, 2:]) + 0.5 * (u[j, 1:-1] + q[1:-1, j - 1])) / pivot
        for j in range(n - 2, 0, -1):
            v[j, 1:-1] = p[1:-1, j] * v[j + 1, 1:-1] + q[1:-1, j]
        for j in range(1, n - 1):
            pivot = 2.0 - 0.5 * p[1:-1, j - 1]
            p[1:-1, j] = 0.5 / pivot
            q[1:-1, j] = (0.25 * (v[:-2, j] + v[2:, j]) + 0.5 * (v[1:-1, j] + q[1:-1, j - 1])) / pivot
        for j in range(n - 2, 0, -1):
            u[1:-1, j] = p[1:-1, j] * u[1:-1, j + 1] + q[1:-1, j]
    return u


def jacobi_1d(a: Tensor, b: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        b[1:-1] = 0.33333 * (a[:-2] + a[1:-1] + a[2:])
        a[1:-1] = 0.33333 * (b[:-2] + b[1:-1] + b[2:])
    return a


def fdtd(ex: Tensor, ey: Tensor, hz: Tensor, source: Tensor) -> Tensor:
    for t in range(source.shape[0]):
        ey[0] = source[t]
        ey[1:] -= 0.5 * (hz[1:] - hz[:-1])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return hz


def cavity_flow(stream: Tensor, vorticity: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        for _ in range(20):
            old = stream.clone()
            near = old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]
            stream[1:-1, 1:-1] = 0.25 * (near + vorticity[1:-1, 1:-1])
        vorticity[0] = -2.0 * stream[1]
        vorticity[-1] = -2.0 * stream[-2] - 1.0
        vorticity[:, 0] = -2.0 * stream[:, 1]
        vorticity[:, -1] = -2.0 * stream[:, -2]
        old = vorticity.clone()
        along = (stream[2:, 1:-1] - stream[:-2, 1:-1]) * (old[1:-1, 2:] - old[1:-1, :-2])
        across = (stream[1:-1, 2:] - stream[1:-1, :-2]) * (old[2:, 1:-1] - old[:-2, 1:-1])
        near = old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]
        vorticity[1:-1, 1:-1] = 0.6 * old[1:-1, 1:-1] + 0.1 * near + 0.005 * (across - along)
    return vorticity


def sparse_rows(y: Tensor, starts: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    for i in range(y.shape[0]):
        begin, end = starts[i], starts[i + 1]
        y[i] = values[begin:end] @ x[columns[begin:end]]
    return y


def lorenz_ensemble(states: Tensor, rho: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        x, y, z = states.unbind(-1)
        states = states + 0.002 * torch.stack([10.0 * (y - x), x * (rho - z) - y, x * y - 2.5 * z], -1)
    return states


def recursive_filter(out: Tensor, signal: Tensor) -> Tensor:
    first = second = torch.zeros_like(signal[0])
    for t, x in enumerate(signal):
        y = 0.2 * x + first
        first = 0.4 * x + 0.37 * y + second
        second = 0.2 * x - 0.2 * y
        out[t] = y
    return out


def wave_3d(now: Tensor, before: Tensor, steps: int) -> Tensor:
    inner = (slice(1, -1),) * 3
    for _ in range(steps):
        near = now[2:, 1:-1, 1:-1] + now[:-2, 1:-1, 1:-1] + now[1:-1, 2:, 1:-1] + now[1:-1, :-2, 1:-1]
        near += now[1:-1, 1:-1, 2:] + now[1:-1, 1:-1, :-2]
        before[inner] = 1.4 * now[inner] - before[inner] + 0.1 * near
        now, before = before, now
    return now


def page_rank(rank: Tensor, sources: Tensor, targets: Tensor, share: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        received = torch.zeros_like(rank).index_add(0, targets, (rank * share)[sources])
        rank = 0.15 / len(rank) + 0.85 * received
    return rank


def kalman(mean: Tensor, spread: Tensor, motion: Tensor, sensor: Tensor, readings: Tensor) -> Tensor:
    for reading in readings:
        mean = motion @ mean
        spread = motion @ spread @ motion.T + 0.01 * torch.eye(len(mean), dtype=mean.dtype)
        seen = sensor @ spread
        gain = torch.linalg.solve(seen @ sensor.T + 0.1 * torch.eye(len(sensor), dtype=mean.dtype), seen).T
        mean = mean + gain @ (reading - sensor @ mean)
        spread = spread - gain @ seen
    return mean


def escape_times(counts: Tensor, real: Tensor, imaginary: Tensor, steps: int) -> Tensor:
    x = y = torch.zeros_like(real)
    while (is_active := (counts < steps) & (x * x + y * y <= 4.0)).any():
        x, y = torch.where(is_active, x * x - y * y + real, x), torch.where(is_active, 2.0 * x * y + imaginary, y)
        counts = counts + is_active
    return counts


def elman(hidden: Tensor, inputs: Tensor, input_weights: Tensor, hidden_weights: Tensor) -> Tensor:
    for x in inputs:
        hidden = torch.tanh(x @ input_weights + hidden @ hidden_weights)
    return hidden


def gravity(positions: Tensor, velocities: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        gaps = positions[None] - positions[:, None]
        squared = (gaps * gaps).sum(-1, keepdim=True) + 0.1
        velocities += 0.001 * (gaps * (1.0 / (squared * squared.sqrt()))).sum(1)
        positions += 0.001 * velocities
    return positions
