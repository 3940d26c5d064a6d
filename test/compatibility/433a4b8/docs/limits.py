import torch
import torch_ext as tx


def recurse(x):
    return tx.cond(x > 9, lambda: x, lambda: recurse(x + 1))


try:
    recurse(torch.zeros(()))
except tx.Error as error:
    assert "nested deeper than the limit of 48" in str(error)
