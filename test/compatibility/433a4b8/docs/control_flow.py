import torch
import torch_ext as tx

xs = torch.arange(6.0).view(3, 2)
total, count = tx.fori_loop(0, 3, lambda i, c: (c[0] + xs[i], c[1] + 1), (0.0, 0))
assert total.tolist() == [6, 9] and count.dtype == torch.int64

table = torch.ones(4, 2)


def fill(i, _):
    table[i] = table[i - 1] * 2


tx.fori_loop(1, 4, fill, None)
assert table[:, 0].tolist() == [1, 2, 4, 8]
