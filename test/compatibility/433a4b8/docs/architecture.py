import torch
import torch_ext as tx


def decay(h, xs, w):
    return tx.fori_loop(0, len(xs), lambda i, h: (h * w.exp() + xs[i]).tanh(), h)


context = tx.lower(decay, torch.zeros(1024), torch.ones(50, 1024), torch.ones(1024))
print(context.ir_text(), context.kernel_text())
