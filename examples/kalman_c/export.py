"""Exports a Kalman filter for any number of readings, as kalman.o and kalman.h."""

import sys

import torch
from torch import Tensor

import torch_ext as tx

DT = 0.1
motion = torch.eye(4) + DT * torch.diag(torch.ones(2), 2)
drift = 1e-3 * torch.eye(4)
sensors = torch.eye(4)[:2]


def track(mean: Tensor, covariance: Tensor, readings: Tensor, noise: float) -> Tensor:
    """Returns the positions. The mean and the covariance are updated in place, so the next call goes on from them."""
    positions = []
    for reading in readings:
        mean.copy_(motion @ mean)
        covariance.copy_(motion @ covariance @ motion.T + drift)
        spread = sensors @ covariance @ sensors.T + noise**2 * torch.eye(2)
        gain = torch.linalg.solve(spread, sensors @ covariance).T
        mean += gain @ (reading - sensors @ mean)
        covariance -= gain @ sensors @ covariance
        positions.append(sensors @ mean)
    return torch.stack(positions)


if __name__ == "__main__":
    example = torch.zeros(4), torch.eye(4), torch.zeros(100, 2), 0.5
    context = tx.lower(track, *example, dynamic_shapes={"readings": {0: torch.export.Dim("steps")}})
    context.export_c(sys.argv[1] if len(sys.argv) > 1 else ".", name="kalman")
