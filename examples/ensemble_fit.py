"""Fits the stiffness and the damping of many pendulums at once, by Gauss and Newton's method.

All is written for one pendulum. Each fit stops when it has converged, after its own number of steps.
"""

import torch
from torch import Tensor
from torch.func import jacfwd, vmap

import torch_ext as tx


def swing(parameters: Tensor) -> Tensor:
    stiffness, damping = parameters
    angle, speed, angles = torch.ones(()), torch.zeros(()), []
    for _ in range(100):
        speed = speed - 0.03 * (stiffness * angle.sin() + damping * speed)
        angle = angle + 0.03 * speed
        angles.append(angle)
    return torch.stack(angles)


def fit(observed: Tensor) -> Tensor:
    parameters = torch.tensor([2.0, 0.5])
    for _ in range(30):
        slopes = jacfwd(swing)(parameters)
        change = torch.linalg.solve(slopes.T @ slopes, slopes.T @ (observed - swing(parameters)))
        parameters = parameters + change
        if change.abs().max() < 1e-4:
            break
    return parameters


def main() -> None:
    torch.manual_seed(0)
    truth = torch.tensor([1.5, 0.3]) + torch.rand(1000, 2) * torch.tensor([1.0, 0.4])
    observed = tx.compile(vmap(swing))(truth) + 0.001 * torch.randn(1000, 100)
    error = (tx.compile(vmap(fit), strict=True)(observed) - truth).abs().max()
    assert error < 0.01
    print(f"1,000 fits, with a largest error of {error:.4f}")


if __name__ == "__main__":
    main()
