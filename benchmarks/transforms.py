"""Code that is written for one point, under `vmap` and the derivatives of `torch.func`, and the same in JAX."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, jacfwd, jvp, vmap

from benchmarks.scientific import Case


def _trial_step(library: Any, x: Any, v: Any, h: Any, mu: Any) -> tuple[Any, Any, Any]:
    """Takes a step of Heun's method for Van der Pol's oscillator. Also returns how far Euler's is from it."""
    a = mu * (1 - x * x) * v - x
    x1, v1 = x + h * v, v + h * a
    a1 = mu * (1 - x1 * x1) * v1 - x1
    return x + h / 2 * (v + v1), v + h / 2 * (a + a1), h / 2 * (library.abs(v1 - v) + library.abs(a1 - a))


def adaptive_odes(count: int = 10_000) -> Case:
    def solve(mu: Tensor) -> Tensor:
        x, v, t, h = mu * 0 + 2, mu * 0, mu * 0, mu * 0 + 0.01
        while t < 5:
            x1, v1, error = _trial_step(torch, x, v, h, mu)
            if error < 1e-3:
                x, v, t = x1, v1, t + h
            h = torch.minimum(h * (0.9 * (1e-3 / error).sqrt()).clamp(0.2, 2), 5.001 - t)
        return x

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def solve(mu: Any) -> Any:
            def step(carry: Any) -> Any:
                x, v, t, h = carry
                x1, v1, error = _trial_step(jnp, x, v, h, mu)
                x, v, t = jax.lax.cond(error < 1e-3, lambda: (x1, v1, t + h), lambda: (x, v, t))
                return x, v, t, jnp.minimum(h * jnp.clip(0.9 * jnp.sqrt(1e-3 / error), 0.2, 2), 5.001 - t)

            return jax.lax.while_loop(lambda carry: carry[2] < 5, step, (mu * 0 + 2, mu * 0, mu * 0, mu * 0 + 0.01))[0]

        return jax.vmap(solve)  # type: ignore[no-any-return]

    return Case(vmap(solve), (4 * torch.rand(count),), in_jax, 0.01)


def mandelbrot(side: int = 256, limit: int = 200) -> Case:
    def escape_time(c: Tensor) -> Tensor:
        z, count = torch.zeros_like(c), torch.zeros(())
        while z.real**2 + z.imag**2 < 4 and count < limit:
            z, count = z * z + c, count + 1
        return count

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def escape_time(c: Any) -> Any:
            return jax.lax.while_loop(
                lambda s: (s[0].real ** 2 + s[0].imag ** 2 < 4) & (s[1] < limit),
                lambda s: (s[0] * s[0] + c, s[1] + 1),
                (jnp.zeros_like(c), 0.0),
            )[1]

        return lambda grid: jax.vmap(jax.vmap(escape_time))(grid).mean(1)

    grid = torch.complex(*torch.meshgrid(torch.linspace(-2, 1, side), torch.linspace(-1.5, 1.5, side), indexing="xy"))
    return Case(lambda grid: vmap(vmap(escape_time))(grid).mean(1), (grid,), in_jax, 0.02)


def per_sample_gradients(batch: int = 64, steps: int = 50, width: int = 32) -> Case:
    def loss(w: Tensor, xs: Tensor) -> Tensor:
        h = torch.zeros(width)
        for x in xs:
            h = torch.tanh(w @ h + x)
        return (h * h).sum()

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def loss(w: Any, xs: Any) -> Any:
            h = jax.lax.scan(lambda h, x: (jnp.tanh(w @ h + x), None), jnp.zeros(width), xs)[0]
            return (h * h).sum()

        return jax.vmap(jax.grad(loss), (None, 0))  # type: ignore[no-any-return]

    return Case(vmap(grad(loss), (None, 0)), (torch.randn(width, width) / 8, torch.randn(batch, steps, width)), in_jax)


def _predation(library: Any, theta: Any, state: Any) -> Any:
    prey, predators = state
    rates = theta[0] * prey - theta[1] * prey * predators, theta[2] * prey * predators - theta[3] * predators
    return state + 0.01 * library.stack(rates)


def hessian_vector_product(series: int = 64, steps: int = 500) -> Case:
    def loss(theta: Tensor, observed: Tensor) -> Tensor:
        state, total = observed[0], torch.zeros(())
        for row in observed:
            state = _predation(torch, theta, state)
            total = total + ((state - row) ** 2).mean()
        return total

    def product(theta: Tensor, direction: Tensor, observed: Tensor) -> Tensor:
        return jvp(lambda theta: grad(loss)(theta, observed), (theta,), (direction,))[1]  # type: ignore[no-any-return]

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def loss(theta: Any, observed: Any) -> Any:
            def step(carry: Any, row: Any) -> Any:
                state = _predation(jnp, theta, carry[0])
                return (state, carry[1] + ((state - row) ** 2).mean()), None

            return jax.lax.scan(step, (observed[0], 0.0), observed)[0][1]

        return lambda theta, v, observed: jax.jvp(lambda theta: jax.grad(loss)(theta, observed), (theta,), (v,))[1]

    return Case(product, (torch.tensor([1.1, 0.9, 0.8, 1.0]), torch.randn(4), 1 + torch.rand(steps, 2, series)), in_jax)


def _swing(library: Any, s: Any) -> Any:
    return s + 0.02 * library.stack([s[2], s[3], library.sin(s[1] - s[0]) - s[0], library.sin(s[0] - s[1]) - s[1]])


def _sighting(library: Any, s: Any) -> Any:
    return library.stack([library.sin(s[0]) + library.sin(s[1]), library.cos(s[0]) * s[1]])


def _kalman_step(library: Any, jacobian: Any, mean: Any, covariance: Any, seen: Any) -> tuple[Any, Any]:
    f = jacobian(lambda s: _swing(library, s))(mean)
    mean, covariance = _swing(library, mean), f @ covariance @ f.T + 0.01 * library.eye(4)
    h = jacobian(lambda s: _sighting(library, s))(mean)
    gain = library.linalg.solve(h @ covariance @ h.T + 0.1 * library.eye(2), h @ covariance).T
    return mean + gain @ (seen - _sighting(library, mean)), covariance - gain @ h @ covariance


def extended_kalman_filter(steps: int = 2000) -> Case:
    def track(sightings: Tensor) -> Tensor:
        mean, covariance = torch.full((4,), 0.3), torch.eye(4)
        for seen in sightings:
            mean, covariance = _kalman_step(torch, jacfwd, mean, covariance, seen)
        return mean

    def in_jax(jax: Any, jnp: Any) -> Callable[..., Any]:
        def step(carry: Any, seen: Any) -> Any:
            return _kalman_step(jnp, jax.jacfwd, carry[0], carry[1], seen), None

        return lambda sightings: jax.lax.scan(step, (jnp.full(4, 0.3), jnp.eye(4)), sightings)[0][0]

    return Case(track, (0.3 * torch.sin(torch.arange(steps)[:, None] / torch.tensor([50.0, 40.0])),), in_jax, 0.01)


CASES: dict[str, Callable[[], Case]] = {
    case.__name__: case
    for case in (adaptive_odes, mandelbrot, per_sample_gradients, hessian_vector_product, extended_kalman_filter)
}
