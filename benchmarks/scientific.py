"""Loops made of transforms, special functions, samplers, masks and sparse products, in plain torch and in JAX.

Each case gives the torch function, its arguments, and a function that builds the same in JAX. A case that draws
returns a mean over many draws, so that the two can be compared.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Case(NamedTuple):
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    in_jax: Callable[[Any, Any], Callable[..., Any]]  # from the modules jax and jax.numpy
    tolerance: float = 1e-3


def burgers(size: int = 1024, steps: int = 1000, dt: float = 1e-4) -> Case:
    waves = torch.fft.rfftfreq(size, 1 / size)
    decay = torch.exp(-0.02 * dt * waves**2)

    def solve(u: Tensor, waves: Tensor, decay: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(u)
        for _ in range(steps):
            u = torch.fft.irfft(spectrum)
            spectrum = decay * (spectrum - 0.5j * dt * waves * torch.fft.rfft(u * u))
        return torch.fft.irfft(spectrum)  # type: ignore[no-any-return]

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def solve(u: Any, waves: Any, decay: Any) -> Any:
            def step(_: int, spectrum: Any) -> Any:
                u = jnp.fft.irfft(spectrum)
                return decay * (spectrum - 0.5j * dt * waves * jnp.fft.rfft(u * u))

            return jnp.fft.irfft(jax.lax.fori_loop(0, steps, step, jnp.fft.rfft(u)))

        return solve

    return Case(solve, (torch.sin(torch.arange(size) * 2 * math.pi / size), waves, decay), in_jax)


def schroedinger(size: int = 2048, steps: int = 500, dt: float = 1e-3) -> Case:
    x = torch.linspace(-20, 20, size)
    kinetic = torch.exp(-0.5j * dt * (2 * math.pi * torch.fft.fftfreq(size, 40 / size)) ** 2)

    def evolve(psi: Tensor, potential: Tensor, kinetic: Tensor) -> Tensor:
        for _ in range(steps):
            psi = psi * torch.exp(-1j * dt * (potential + psi.abs() ** 2))
            psi = torch.fft.ifft(kinetic * torch.fft.fft(psi))
        return psi.abs()

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def evolve(psi: Any, potential: Any, kinetic: Any) -> Any:
            def step(_: int, psi: Any) -> Any:
                psi = psi * jnp.exp(-1j * dt * (potential + jnp.abs(psi) ** 2))
                return jnp.fft.ifft(kinetic * jnp.fft.fft(psi))

            return jnp.abs(jax.lax.fori_loop(0, steps, step, psi))

        return evolve

    return Case(evolve, (torch.exp(-x * x + 2j * x), 0.5 * x * x, kinetic), in_jax)


def gamma_regression(count: int = 10_000, steps: int = 100) -> Case:
    x = torch.randn(count)
    y = torch.distributions.Gamma(torch.exp(1 + 0.5 * x), 2.0).sample()

    def fit(x: Tensor, y: Tensor) -> Tensor:
        theta, loss = torch.zeros(3), torch.zeros(())
        for _ in range(steps):
            theta = theta.detach().requires_grad_()
            shape = torch.exp(theta[0] + theta[1] * x)
            loss = (torch.lgamma(shape) - shape * theta[2] - (shape - 1) * y.log() + theta[2].exp() * y).mean()
            theta = theta - 0.1 * torch.autograd.grad(loss, theta)[0]
            loss = loss.detach()
        return torch.cat([theta.detach(), loss[None]])

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def fit(x: Any, y: Any) -> Any:
            def loss_of(theta: Any) -> Any:
                shape = jnp.exp(theta[0] + theta[1] * x)
                return jnp.mean(
                    jax.lax.lgamma(shape) - shape * theta[2] - (shape - 1) * jnp.log(y) + jnp.exp(theta[2]) * y
                )

            def step(_: int, carry: Any) -> Any:
                loss, gradient = jax.value_and_grad(loss_of)(carry[0])
                return carry[0] - 0.1 * gradient, loss

            return jnp.append(*jax.lax.fori_loop(0, steps, step, (jnp.zeros(3), 0.0)))

        return fit

    return Case(fit, (x, y), in_jax)


def gibbs(chains: int = 64, units: int = 10, steps: int = 200) -> Case:
    """Poisson counts whose rates share a gamma prior, whose own rate is unknown."""
    hours = torch.linspace(1, 100, units)

    def sample(counts: Tensor, hours: Tensor) -> Tensor:
        beta, total = torch.ones(chains, 1), torch.zeros(chains, units)
        for _ in range(steps):
            rates = torch.distributions.Gamma(counts + 1.8, hours + beta).sample()
            beta = torch.distributions.Gamma(units * 1.8 + 0.01, 1 + rates.sum(1, keepdim=True)).sample()
            total = total + rates
        return total.mean(0) / steps

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def sample(counts: Any, hours: Any) -> Any:
            def step(carry: Any, keys: Any) -> Any:
                rates = jax.random.gamma(keys[0], counts + 1.8, (chains, units)) / (hours + carry[0])
                beta = jax.random.gamma(keys[1], units * 1.8 + 0.01, (chains, 1)) / (1 + rates.sum(1, keepdims=True))
                return (beta, carry[1] + rates), None

            start = jnp.ones((chains, 1)), jnp.zeros((chains, units))
            return jax.lax.scan(step, start, jax.random.split(jax.random.key(0), (steps, 2)))[0][1].mean(0) / steps

        return sample

    return Case(sample, (torch.poisson(0.3 * hours), hours), in_jax, 0.05)


def particle_filter(particles: int = 4096, steps: int = 100) -> Case:
    def track(observations: Tensor) -> Tensor:
        x, means = torch.randn(particles), []
        for y in observations:
            x = 0.9 * x + 0.5 * torch.randn(particles)
            weights = torch.softmax(-0.5 * (y - x) ** 2, 0)
            means.append((weights * x).sum())
            x = x[torch.multinomial(weights, particles, replacement=True)]
        return torch.stack(means)

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def step(x: Any, given: Any) -> Any:
            y, keys = given
            x = 0.9 * x + 0.5 * jax.random.normal(keys[0], (particles,))
            weights = jax.nn.softmax(-0.5 * (y - x) ** 2)
            return jax.random.choice(keys[1], x, (particles,), p=weights), (weights * x).sum()

        keys = jax.random.split(jax.random.key(0), (steps, 2))
        return lambda ys: jax.lax.scan(step, jax.random.normal(jax.random.key(1), (particles,)), (ys, keys))[1]

    return Case(track, (2 * torch.sin(torch.arange(steps) / 8),), in_jax, 0.1)


def conjugate_gradients(side: int = 128, steps: int = 100) -> Case:
    nodes = torch.arange(side * side).view(side, side)
    edges = torch.cat(
        [torch.stack([a.flatten(), b.flatten()]) for a, b in ((nodes[1:], nodes[:-1]), (nodes[:, 1:], nodes[:, :-1]))],
        1,
    )
    places = torch.cat([edges, edges.flip(0), nodes.view(1, -1).expand(2, -1)], 1)
    entries = torch.where(places[0] == places[1], 4.1, -1.0)
    matrix = torch.sparse_coo_tensor(places, entries, check_invariants=True).to_sparse_csr()

    def solve(b: Tensor) -> Tensor:
        x, r, p, size = torch.zeros_like(b), b, b, b @ b
        for _ in range(steps):
            q = matrix @ p
            alpha = size / (p @ q)
            x, r = x + alpha * p, r - alpha * q
            size, earlier = r @ r, size
            p = r + size / earlier * p
        return x

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        from jax.experimental.sparse import BCSR

        parts = matrix.values(), matrix.col_indices().int(), matrix.crow_indices().int()
        same = BCSR(tuple(jnp.asarray(part.numpy()) for part in parts), shape=tuple(matrix.shape))  # type: ignore[arg-type]

        def step(_: int, carry: Any) -> Any:
            x, r, p, size = carry
            q = same @ p
            alpha = size / (p @ q)
            x, r = x + alpha * p, r - alpha * q
            return x, r, r + (r @ r) / size * p, r @ r

        return lambda b: jax.lax.fori_loop(0, steps, step, (jnp.zeros_like(b), b, b, b @ b))[0]

    return Case(solve, (torch.randn(side * side),), in_jax)


def _pushed(library: Any, state: Any) -> Any:
    """One step of a pole on a cart, which is pushed the way that the pole leans."""
    speed, angle, spin = (state[:, k] for k in (1, 2, 3))
    sine, cosine = library.sin(angle), library.cos(angle)
    push = (library.where(angle > 0, 10.0, -10.0) + 0.05 * spin * spin * sine) / 1.1
    turn = (9.8 * sine - cosine * push) / (2 / 3 - cosine * cosine / 22)
    return state + 0.02 * library.stack([speed, push - turn * cosine / 22, spin, turn], 1)


def environments(count: int = 4096, steps: int = 200) -> Case:
    def play(state: Tensor) -> Tensor:
        episodes = torch.zeros(())
        for _ in range(steps):
            state = _pushed(torch, state)
            done = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > 0.21)
            state[done] = 0.1 * torch.rand(int(done.sum()), 4) - 0.05
            episodes = episodes + done.sum()
        return episodes

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def step(state: Any, key: Any) -> Any:
            state = _pushed(jnp, state)
            done = (jnp.abs(state[:, 0]) > 2.4) | (jnp.abs(state[:, 2]) > 0.21)
            return jnp.where(done[:, None], 0.1 * jax.random.uniform(key, state.shape) - 0.05, state), done.sum()

        return lambda state: jax.lax.scan(step, state, jax.random.split(jax.random.key(0), steps))[1].sum()

    return Case(play, (0.1 * torch.rand(count, 4) - 0.05,), in_jax, 0.05)


CASES: dict[str, Callable[[], Case]] = {
    case.__name__: case
    for case in (burgers, schroedinger, gamma_regression, gibbs, particle_filter, conjugate_gradients, environments)
}
