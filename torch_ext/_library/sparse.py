"""Products with a sparse matrix from outside the recorded code. Its indices and values are captured as they are."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext import _torch_private as private
from torch_ext._base.errors import IndexRangeError, OperandError, UnsupportedError
from torch_ext._ir.array import Array, check, concat, constant, zeros
from torch_ext._library.api import composite
from torch_ext._library.factorisations import offer_natively, record
from torch_ext._ops.chosen_kernels import call_own_kernel
from torch_ext._ops.indexing import gather, running_sum, scatter, segment_numbers
from torch_ext._ops.ordering import first_in_order
from torch_ext._ops.table import Rules
from torch_ext._tracing.recording import current

rules = Rules()

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_MOST_ENTRIES = 2**31 - 1  # indices are int32, as the product is bound by reading them


@composite("torch_ext.sparse_product")
def sparse_product(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    """A matrix of compressed rows times a dense matrix. Row k has the entries from starts[k] to starts[k + 1]."""
    rows = torch.searchsorted(starts, torch.arange(columns.shape[0], dtype=starts.dtype), right=True) - 1
    return dense.new_zeros(starts.shape[0] - 1, dense.shape[1]).index_add(0, rows, values[:, None] * dense[columns])


def _kernel(starts: Array, columns: Array, values: Array, dense: Array) -> Any:
    if dense.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    arguments = {"starts": starts, "columns": columns, "values": values, "dense": dense}
    return call_own_kernel("sparse_product", arguments, dense.dtype, (starts.size - 1, dense.shape[1]))


offer_natively("sparse_product", _kernel)


class _Matrix(NamedTuple):
    """One of the caller's matrices, or its transpose."""

    tensor: Tensor
    is_transposed: bool = False


def _checked(indices: Array, limit: int) -> Array:
    """Returns indices that are safe to read through, even where the product is moved before the check."""
    indices = indices.to(torch.int64)
    check((indices >= 0) & (indices < limit), IndexRangeError, "A sparse matrix has an index that is out of range")
    return indices.max(0).min(limit - 1)


def _fingerprint(tensor: Tensor) -> Any:
    with private.plain_torch():
        parts = [(part.data_ptr(), part.shape) for part in private.sparse_parts(tensor)]
        return tensor.shape, tensor.requires_grad, tensor.is_sparse and tensor.is_coalesced(), parts


def _require_matrix(tensor: Tensor) -> None:
    """Refuses what is not supported, and records again when the matrix gets other indices or values."""
    with private.plain_torch():
        if tensor.layout not in _LAYOUTS or tensor.ndim != 2 or tensor.dense_dim() or not tensor.is_cpu:
            raise UnsupportedError.at("A sparse tensor in compiled code must be a COO, CSR or CSC matrix on the CPU")
        if max(*tensor.shape, private.sparse_parts(tensor)[-1].numel()) > _MOST_ENTRIES:
            raise UnsupportedError.at(f"A sparse matrix can have at most {_MOST_ENTRIES} rows, columns and entries")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError.at("Compiled code gives no gradient to a sparse matrix", "Detach it first.")
    seen = _fingerprint(tensor)
    current().assumptions.append(lambda _: _fingerprint(tensor) == seen)


def _matrix_of(tensor: Tensor) -> _Matrix:
    known = current().sparse_matrices
    if id(tensor) not in known:
        _require_matrix(tensor)
        known[id(tensor)] = tensor, _Matrix(tensor)
    matrix: _Matrix = known[id(tensor)][1]
    return matrix


def _compressed_rows(matrix: _Matrix) -> tuple[Array, Array, Array]:
    """Returns the rows' starts, the columns and the values. This does not depend on a loop, and so leaves it."""
    tensor = matrix.tensor
    with private.plain_torch():
        parts, is_coalesced = private.sparse_parts(tensor), tensor.is_sparse and tensor.is_coalesced()
    *indices, values = map(current().read, parts)
    count, major = values.size, int(tensor.layout is torch.sparse_csc)
    if tensor.is_sparse:
        pair = [_checked(indices[0].narrow(0, k, 1).reshape([count]), tensor.shape[k]) for k in (0, 1)]
    else:
        starts, minor = _checked(indices[0], count + 1), _checked(indices[1], tensor.shape[1 - major])
        if major == matrix.is_transposed:
            return starts, minor, values
        pair = [segment_numbers(starts, count).max(0).min(tensor.shape[major] - 1), minor][:: -1 if major else 1]
    rows, columns = pair[:: -1 if matrix.is_transposed else 1]
    if matrix.is_transposed or not is_coalesced:
        order = first_in_order(rows, 0, count, descending=False)[1]
        columns, values = gather(columns, [0], [order]), gather(values, [0], [order])
    ones = constant(1, torch.int64).expand((count,))
    lengths = scatter(zeros((tensor.shape[matrix.is_transposed],), torch.int64), [0], [rows], ones, "add")
    return concat([zeros((1,), torch.int64), running_sum(lengths)], 0), columns, values


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided


@rules.field("sparse_rule", "mm.")
def _product(left: Tensor, right: Tensor) -> Tensor:
    if _is_sparse(left) and _is_sparse(right):
        raise UnsupportedError.at("Compiled code cannot multiply two sparse matrices", "Multiply them before.")
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0] or left.dtype is not right.dtype:
        found = " and ".join(f"{x.dtype} {list(x.shape)}" for x in (left, right))
        raise OperandError.at(f"A sparse product cannot multiply {found}")
    if _is_sparse(right):
        return _product(_transposed(right), left.t()).t().contiguous()
    recording, matrix = current(), _matrix_of(left)
    with recording.running(user_code=False):
        dense, shape = recording.read(right), (left.shape[0], right.shape[1])
        if 0 in shape or private.sparse_parts(matrix.tensor)[-1].numel() == 0:
            return recording.new_tensor(zeros(shape, dense.dtype), device=right.device)
        starts, columns, values = _compressed_rows(matrix)
        (result,) = record(sparse_product, starts.to(torch.int32), columns.to(torch.int32), values, dense)
        return recording.new_tensor(result, device=right.device)


@rules.field("sparse_rule", "mv.")
def _times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    if vector.ndim != 1 or _is_sparse(vector):
        raise OperandError.at(f"mv needs a dense vector, but received shape {list(vector.shape)}")
    return _product(matrix, vector[:, None])[:, 0].clone()


def _with_addend(multiply: Any, x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product: Tensor = multiply(a, b) * alpha
    return product if isinstance(beta, int | float) and beta == 0 else product + x * beta


rules.add("addmm.", "_sparse_addmm.", sparse_rule=functools.partial(_with_addend, _product))
rules.add("addmv.", sparse_rule=functools.partial(_with_addend, _times_vector))


@rules.field("sparse_rule", "t.")
def _transposed(tensor: Tensor) -> Tensor:
    # torch's transpose of a COO matrix is a copy, which would miss a later change to the values.
    matrix = _matrix_of(tensor)
    with private.plain_torch():
        result = tensor.t()
    current().sparse_matrices[id(result)] = result, matrix._replace(is_transposed=not matrix.is_transposed)
    return result


@rules.field("sparse_rule", "detach.", "alias.")
def _same(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return _transposed(_transposed(tensor))


rules.add("transpose.int", sparse_rule=lambda x, first, second: _transposed(x) if (first - second) % 2 else _same(x))
rules.add("permute.", sparse_rule=lambda x, dims: _transposed(x) if dims[0] % 2 else _same(x))
