"""Every module's part of the op table."""

from torch_ext._autograd import functions as autograd_functions
from torch_ext._control import optimizers
from torch_ext._device import kernels
from torch_ext._dispatch import foreach, functions
from torch_ext._library import attention, builtin, linear_algebra, recurrent, transformer
from torch_ext._ops import (
    backward,
    convolution,
    creation,
    decompositions,
    distances,
    elementwise,
    embeddings,
    factorisations,
    histograms,
    indexing,
    losses,
    movement,
    nn,
    normalisation,
    ordering,
    padding,
    pooling,
    products,
    random,
    reductions,
    resampling,
    special,
    traits,
)
from torch_ext._ops.dynamic import compute, indexed, views
from torch_ext._staging import torch_forms

_MODULES = (
    *(backward, convolution, creation, decompositions, distances, elementwise, embeddings, factorisations),
    *(histograms, indexing, losses, movement, nn, normalisation, ordering, padding),
    *(pooling, products, random, reductions, resampling, special, traits),
    *(compute, indexed, views),
    *(functions, foreach, autograd_functions, optimizers, torch_forms),
    *(builtin, attention, linear_algebra, recurrent, transformer, kernels),
)
ALL_RULES = [module.rules for module in _MODULES]
