import torch
import torch_ext as tx


def step(i, state):  # 4,096 damped pendulums
    angle, speed = state
    speed = speed - 0.01 * (angle.sin() + 0.1 * speed)
    return angle + 0.01 * speed, speed


start = torch.randn(4096), torch.zeros(4096)
angle, speed = tx.fori_loop(0, 1000, step, start)  # one native call
