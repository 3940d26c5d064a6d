"""Whole algorithms of several fields, in plain Python."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain_oracle import assert_compiles
from torch import nn

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def particle_filter(xs):
    n = 64
    part = torch.linspace(-1, 1, n, dtype=xs.dtype)
    w = torch.full((n,), 1 / n, dtype=xs.dtype)
    est = []
    res = 0
    for z in xs[:, 0]:
        part = 0.9 * part + 0.1 * torch.sin(7 * part + z)
        w = w * torch.exp(-0.5 * (z - part) ** 2)
        w /= w.sum()
        if 1 / (w**2).sum() < n * 0.9:
            idx = torch.searchsorted(w.cumsum(0), (torch.arange(n) + 0.5) / n).clamp(max=n - 1)
            part = part[idx]
            w.fill_(1 / n)
            res += 1
        est.append((w @ part).item())
    return (est, res)


@program
def beam_search(xs):
    W = xs[:4]
    seqs = torch.zeros(3, 1, dtype=torch.long)
    sc = torch.tensor([0, -1.0, -2], dtype=xs.dtype)
    for t in range(120):
        lp = F.log_softmax(W[seqs[:, -1]] + xs[t], -1)
        sc, ix = (sc[:, None] + lp).view(-1).topk(3)
        seqs = torch.cat([seqs[ix // 4], (ix % 4).unsqueeze(1)], dim=1)
    return (seqs, sc)


@program
def growing_cache(xs):
    K = V = None
    outs = []
    for x in xs:
        k = x[None] * 2
        K = k if K is None else torch.cat([K, k])
        V = x[None] if V is None else torch.cat((V, x[None]), 0)
        outs.append(torch.softmax(K @ x / 2, -1) @ V)
    return torch.stack(outs)


@program
def conjugate_gradients(xs):
    A = xs @ xs.T + torch.eye(150)
    b = xs[:, 0]
    x = torch.zeros_like(b)
    r = b.clone()
    p = r.clone()
    rs = r @ r
    hist = []
    for k in range(1, 500):  # noqa: B007
        Ap = A @ p
        a = rs / (p @ Ap)
        x += a * p
        r -= a * Ap
        new = r @ r
        hist += [new.sqrt().item()]
        if hist[-1] < 1e-06:
            break
        p = r + new / rs * p
        rs = new
    return (x, k, len(hist))


@program
def pivoted_elimination(xs):
    A = (xs[:24] @ xs[24:48].T + torch.eye(24)).clone()
    n = len(A)
    perm = list(range(n))
    for k in range(n - 1):
        p = k + int(A[k:, k].abs().argmax())
        if p != k:
            A[[k, p]] = A[[p, k]]
            perm[k], perm[p] = (perm[p], perm[k])
        A[k + 1 :, k] /= A[k, k]
        A[k + 1 :, k + 1 :] -= torch.outer(A[k + 1 :, k], A[k, k + 1 :])
    return (A, perm)


@program
def time_warping(xs):
    a, b = (xs[:40, 0], xs[:30, 1])
    D = torch.full((41, 31), float("inf"), dtype=xs.dtype)
    D[0, 0] = 0
    for i in range(1, 41):
        for j in range(1, 31):
            D[i, j] = abs(a[i - 1] - b[j - 1]) + min(D[i - 1, j], D[i, j - 1], D[i - 1, j - 1])
    i, j, path = (40, 30, [])
    while (i, j) != (1, 1):
        path.append((i, j))
        i, j = min([(i - 1, j), (i, j - 1), (i - 1, j - 1)], key=lambda q: D[q].item())
    return (D[-1, -1].clone(), path[::-1])


@program
def suppression(xs):
    order = xs[:, 0].argsort(descending=True)
    keep = []
    while order.numel() > 0:
        i = order[0]
        keep.append(i.item())
        d = (xs[order[1:]] - xs[i]).norm(dim=1)
        order = order[1:][d > 1.5]
    return keep


@program
def ways_to_iterate(xs):
    t = 0
    o = []
    for b in xs.split(1):
        t = 0.5 * t + b.sum()
        o.append(t)
    for b in xs.unbind(0):
        t = 0.5 * t + b.sum()
    for a, b in zip(xs[:-2], xs[2:], strict=True):
        t = t * 0.5 + a @ b
    for a, b in itertools.pairwise(xs):
        t = t * 0.5 + a @ b
    for i, j in itertools.product(range(15), range(4)):
        t = t * 0.9 + xs[i, j]
    return (t, torch.tensor(o))


@program
def returns_by_insert(xs):
    R = 0
    rets = []
    for r in xs[:, 0].tolist()[::-1]:
        R = r + 0.9 * R
        rets.insert(0, R)
    return torch.tensor(rets)


@program
def list_filled_by_index(xs):
    hs = [None] * 150
    h = xs[0]
    for t in range(150):
        h = torch.tanh(h + xs[t])
        hs[t] = h
    return torch.stack(hs)


@program
def best_weights(xs):
    m = nn.Linear(4, 1).double()
    with torch.no_grad():
        for q in m.parameters():
            q.fill_(0.1)
    sh = {k: v.detach().clone() for k, v in m.state_dict().items()}
    best = None
    bl = 1000000000.0
    for x in xs:
        loss = (m(x) - 1).pow(2).sum()
        m.zero_grad()
        loss.backward()
        with torch.no_grad():
            for k, q in m.named_parameters():
                q -= 0.01 * q.grad
                sh[k].mul_(0.9).add_(q, alpha=0.1)
        if loss.item() < bl:
            bl = loss.item()
            best = copy.deepcopy(m.state_dict())
    return (sh, dict(best), bl)


@program
def leapfrog(xs):
    q = xs[0].clone()
    acc = 0
    S = torch.empty(150, 4, dtype=xs.dtype)

    def U(q):
        return (q**4).sum()

    def g(q):
        q = q.detach().requires_grad_(True)
        return torch.autograd.grad(U(q), q)[0]

    for s in range(150):
        p = xs[s]
        qn, pn = (q, p)
        for _ in range(10):
            pn = pn - 0.05 * g(qn)
            qn = qn + 0.1 * pn
            pn = pn - 0.05 * g(qn)
        if math.exp(min(0, float(U(q) - U(qn) + (p @ p - pn @ pn) / 2))) > 0.97:
            q = qn
            acc += 1
        S[s] = q
    return (S, acc / 150)


@program
def sliding_list(xs):
    o = []
    buf = []
    for x in xs:
        buf.append(x)
        if len(buf) > 5:
            buf.pop(0)
        o.append(torch.stack(buf).mean(0))
    return torch.stack(o)


@program
def recent_losses(xs):
    o = []
    L = []
    for x in xs:
        L.append(x.sum().item())
        if len(L) >= 10:
            o.append(sum(L[-10:]) / 10)
    return (o, np.mean(L).item())


@program
def cropped_context(xs):
    idx = torch.zeros(1, 1, dtype=torch.long)
    E = xs[:4]
    for _ in range(130):
        c = idx if idx.size(1) <= 8 else idx[:, -8:]
        logits = E[c].mean(1) + xs[idx.shape[1]]
        idx = torch.cat((idx, logits.argmax(-1, keepdim=True)), dim=1)
    return idx


@program
def tokens_in_a_list(xs):
    t = [1]
    E = xs[:4]
    while len(t) < 120:
        logits = E[torch.tensor(t)].mean(0) + xs[len(t)]
        t.append(int(logits.argmax()))
    return t


@program
def gram_schmidt(xs):
    Q = []
    for v in (xs @ xs.T + torch.eye(150))[:20]:
        for q in Q:
            v = v - q @ v * q
        Q.append(v / v.norm())
    return torch.stack(Q, 1)


@program
def state_machine(xs):
    s = 0
    t = xs[0]
    for x in xs:
        match s:
            case 0:
                t = t + x
                s = 1 if x[0] > 0 else 0
            case 1:
                t = t - x
                s = 2
            case _:
                s = 0
    return (t, s)


@program
def nonzero(xs):
    c = 0
    s = 0
    for x in xs:
        i = (x > 0).nonzero()
        if len(i):
            s = s + x[i[0, 0]]
        (j,) = torch.where(x < 0)
        c += j.numel()
    return (s, c)


@pytest.mark.parametrize("function", PROGRAMS)
def test_program(function):
    assert_compiles(function, torch.randn(150, 4, dtype=torch.float64), tolerance=1e-6, calls=1)
