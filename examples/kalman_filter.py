"""Tracks a point that moves in a plane, from noisy readings of its position: eagerly, then compiled."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import torch_ext as tx

STEPS, DT, NOISE = 20_000, 0.1, 0.5
Belief = tuple[Tensor, Tensor]  # the mean and covariance of (x, y, x's speed, y's speed)

torch.manual_seed(0)
motion = torch.eye(4) + DT * torch.diag(torch.ones(2), 2)
drift = 1e-3 * torch.eye(4)
angles = torch.arange(STEPS) * DT / 20
path = 10 * torch.stack([angles.cos(), (2 * angles).sin()], 1)
readings = path + NOISE * torch.randn(STEPS, 2)


def step(belief: Belief, reading: Tensor) -> tuple[Belief, Tensor]:
    mean, covariance = belief
    mean, covariance = motion @ mean, motion @ covariance @ motion.T + drift
    # The two sensors are independent, so each can be taken in on its own.
    for axis in range(2):
        gain = covariance[:, axis] / (covariance[axis, axis] + NOISE**2)
        mean = mean + gain * (reading[axis] - mean[axis])
        covariance = covariance - torch.outer(gain, covariance[axis])
    return (mean, covariance), mean[:2]


def track_eagerly() -> Tensor:
    belief, positions = (torch.zeros(4), 100 * torch.eye(4)), []
    for reading in readings:
        belief, position = step(belief, reading)
        positions.append(position)
    return torch.stack(positions)


def track_compiled() -> Tensor:
    return tx.scan(step, (torch.zeros(4), 100 * torch.eye(4)), readings)[1]


def timed(function: Callable[[], Tensor]) -> tuple[Tensor, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def main() -> None:
    expected, eager_time = timed(track_eagerly)
    _, first_time = timed(track_compiled)
    actual, compiled_time = timed(track_compiled)
    difference = (actual - expected).abs().max() / expected.abs().max()
    print(f"Kalman filter, {STEPS:,} steps")
    print(f"  error in position   {(readings - path).std():.2f} as read, {(actual - path).std():.2f} filtered")
    print(f"  Python loop         {1e3 * eager_time:8.1f} ms")
    print(f"  tx.scan, first call {1e3 * first_time:8.1f} ms (loads LLVM and compiles)")
    print(f"  tx.scan             {1e3 * compiled_time:8.1f} ms")
    print(f"  agreement           {difference:.1e} of the largest value")
    print(f"  speed-up            {eager_time / compiled_time:.0f}x")
    if not difference < 1e-4:
        raise SystemExit("The compiled loop disagrees with the Python loop.")


if __name__ == "__main__":
    main()
