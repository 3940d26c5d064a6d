"""Every module's part of the op table."""

from torch_ext._autograd import functions as autograd_functions
from torch_ext._control import optimizers
from torch_ext._device import kernels
from torch_ext._dispatch import foreach, functions
from torch_ext._library import attention, builtin, linear_algebra, recurrent, sparse, spectral, transformer
from torch_ext._ops import (
    backward,
    bessel,
    complex,
    convolution,
    creation,
    decompositions,
    distances,
    elementwise,
    embeddings,
    error_functions,
    factorisations,
    fft,
    gamma_functions,
    grid_sampling,
    histograms,
    indexing,
    losses,
    movement,
    nn,
    normalisation,
    order_statistics,
    ordering,
    orthogonal_polynomials,
    padding,
    pooling,
    products,
    random,
    reductions,
    resampling,
    samplers,
    special,
    traits,
)
from torch_ext._ops.dynamic import compute, indexed, views
from torch_ext._staging import torch_forms

_MODULES = (
    *(backward, convolution, creation, decompositions, distances, elementwise, embeddings, factorisations),
    *(histograms, indexing, losses, movement, nn, normalisation, ordering, padding),
    *(pooling, products, random, reductions, resampling, special, traits),
    *(bessel, error_functions, gamma_functions, orthogonal_polynomials),
    *(complex, fft, grid_sampling, order_statistics, samplers),
    *(compute, indexed, views),
    *(functions, foreach, autograd_functions, optimizers, torch_forms),
    *(builtin, attention, linear_algebra, recurrent, sparse, spectral, transformer, kernels),
)
ALL_RULES = [module.rules for module in _MODULES]
