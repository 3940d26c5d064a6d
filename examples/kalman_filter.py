"""Tracks a point that moves in a plane, from noisy readings of its position: eagerly, then compiled."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import torch_ext as tx

STEPS, DT, NOISE = 20_000, 0.1, 0.5

torch.manual_seed(0)
motion = torch.eye(4) + DT * torch.diag(torch.ones(2), 2)
drift = 1e-3 * torch.eye(4)
angles = torch.arange(STEPS) * DT / 20
path = 10 * torch.stack([angles.cos(), (2 * angles).sin()], 1)
readings = path + NOISE * torch.randn(STEPS, 2)


def track(readings: Tensor) -> Tensor:
    mean, covariance, positions = torch.zeros(4), 100 * torch.eye(4), []
    for reading in readings:
        mean, covariance = motion @ mean, motion @ covariance @ motion.T + drift
        # The two sensors are independent, so each can be taken in on its own.
        for axis in range(2):
            gain = covariance[:, axis] / (covariance[axis, axis] + NOISE**2)
            mean = mean + gain * (reading[axis] - mean[axis])
            covariance = covariance - torch.outer(gain, covariance[axis])
        positions.append(mean[:2])
    return torch.stack(positions)


def timed(function: Callable[[Tensor], Tensor]) -> tuple[Tensor, float]:
    start = time.perf_counter()
    return function(readings), time.perf_counter() - start


def main() -> None:
    track_compiled = tx.compile(track)
    expected, eager_time = timed(track)
    _, first_time = timed(track_compiled)
    actual, compiled_time = timed(track_compiled)
    difference = (actual - expected).abs().max() / expected.abs().max()
    print(f"Kalman filter, {STEPS:,} steps")
    print(f"  error in position   {(readings - path).std():.2f} as read, {(actual - path).std():.2f} filtered")
    print(f"  Python loop         {1e3 * eager_time:8.1f} ms")
    print(f"  first compiled call {1e3 * first_time:8.1f} ms (loads LLVM and compiles)")
    print(f"  later calls         {1e3 * compiled_time:8.1f} ms")
    print(f"  agreement           {difference:.1e} of the largest value")
    print(f"  speed-up            {eager_time / compiled_time:.0f}x")
    if not difference < 1e-4:
        raise SystemExit("The compiled loop disagrees with the Python loop.")


if __name__ == "__main__":
    main()
