"""That each transformation of loops happens where it may, and that the values stay Python's."""

import re

import pytest
import torch

import torch_ext as tx
from benchmarks.kernels import by_elements, by_slices
from benchmarks.kernels.cases import ARRAY_LOOPS, KERNELS
from torch_ext._base.options import overridden


def copies(arguments):
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]


def agreeing_text(function, *arguments, exactly=True):
    """Compares the results and the arguments with Python's, and returns the loop IR."""
    ours, theirs = copies(arguments), copies(arguments)
    actual, expected = tx.compile(function, strict=True)(*ours), function(*theirs)
    torch.testing.assert_close((actual, ours), (expected, theirs), **({"rtol": 0, "atol": 0} if exactly else {}))
    return tx.lower(function, *arguments).kernel_text()


def grid(*shape, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def has_vectors(text):
    return bool(re.search(r"float\d\dx\d+ = (add|mul|sub|div|mul_add)\(", text))


@pytest.mark.parametrize("case", ARRAY_LOOPS + KERNELS, ids=lambda case: case.title)
def test_the_benchmarks_give_eagers_results(case):
    arguments = [min(x, 9) if type(x) is int else x for x in case.tensors(10 if case.name == "heat_3d" else 13)]
    ours, theirs = copies(arguments), copies(arguments)
    torch.testing.assert_close(tx.compile(case.function, strict=True)(*ours), case.function(*theirs))


def shifted_sum(x, y, begin, end):
    def body(i, _):
        y[i] = x[i - 1] + x[i + 1]

    return tx.fori_loop(begin, end, body, None)


def test_checks_are_proved_away_for_the_bounds_of_the_call():
    x, y = grid(50), grid(50)
    assert not re.search(r"require|min\(", tx.lower(shifted_sum, x, y, 1, 49).kernel_text())
    assert "require" in tx.lower(shifted_sum, x, y, 1, 50).kernel_text()
    for begin, end in [(1, 49), (5, 20), (7, 7), (9, 3)]:
        shifted_sum(x, y, begin, end)
    assert tx.metrics.counter("compiles") == 1
    shifted_sum(x, y, 0, 49)
    assert y[0] == x[-1] + x[1]
    with pytest.raises(IndexError, match="Index 50 "):
        shifted_sum(x, y, 1, 50)


def test_a_branch_and_a_triangle_bound_an_index():
    def function(a, b):
        def row(i, _):
            def element(j, _):
                b[i, j] = a[i - j - 1, j] + tx.cond(j > 0, lambda: a[i, j - 1] * 1, lambda: a[i, j] * 1)

            return tx.fori_loop(0, i, element, None)

        tx.fori_loop(0, len(a), row, None)

    assert "require" not in agreeing_text(function, grid(20, 20), grid(20, 20))


@pytest.mark.parametrize("size", [33, 64, 70])
def test_independent_steps_are_lanes(size):
    def function(x, y):
        for i in range(size):
            if x[i] > 0.5:
                y[size - 1 - i] = x[i] * x[i] + i

    assert has_vectors(agreeing_text(function, grid(size), grid(size + 1)))


def test_dependent_steps_stay_in_order_and_keep_their_value_in_a_register():
    def function(x):
        for i in range(2, len(x)):
            x[i] = x[i - 1] * 0.5 + x[i - 2] * 0.25 + x[i]

    text = agreeing_text(function, grid(100))
    steps = text.partition("loop:")[2].partition("loop:")[0]
    assert not has_vectors(text) and len(re.findall(r"= b0\[", steps)) == 2 * len(re.findall(r"b0\[.*] =", steps))


def test_an_explicit_sum_keeps_its_order():
    def total(x):
        result = x[0] * 0
        for value in x:
            result = result + value
        return result

    agreeing_text(total, torch.tensor([1e16, 1.0, -1e16, 1.0] * 20, dtype=torch.float64))


@pytest.mark.parametrize("size", [12, 45])
def test_a_wavefront(size):
    assert has_vectors(agreeing_text(by_elements.gauss_seidel, grid(size, size), 2))


def test_steps_on_each_side_of_a_pivot():
    # With a diagonal below zero, step k does change what the other steps read.
    assert has_vectors(agreeing_text(by_elements.floyd_warshall, grid(19, 19) - 0.01 - torch.eye(19)))


def test_an_accumulating_loop_moves_inside():
    text = agreeing_text(by_elements.gemm, grid(3, 40), grid(3, 11), grid(11, 40))
    assert re.search(r"r\d+ <- r\d+", text) and has_vectors(text)


def test_loops_are_not_exchanged_where_that_changes_a_value():
    def function(c, a):
        for k in range(len(a)):
            for j in range(1, len(c)):
                c[j] += c[j - 1] * a[k] - c[k]

    agreeing_text(function, grid(12) / 9, grid(10) / 9)


def test_loops_that_are_not_exchanged_may_have_another_inside():
    def function(c, a):
        for _ in range(len(a)):
            for j in range(len(c)):
                total = a[j] * 1
                for k in range(len(c)):
                    total = total + c[k] * a[k]
                c[j] = total / 9

    agreeing_text(function, grid(12), grid(12), exactly=False)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_threads_share_uneven_rows_and_have_their_own_temporaries(threads):
    def function(a, out):
        for i in range(len(a)):
            running = a[i].cumsum(0)
            for j in range(i):
                out[i, j] = running[j] + running[i]

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        text = agreeing_text(function, grid(130, 130).mul(9).floor(), grid(130, 130))
    finally:
        torch.set_num_threads(before)
    assert "on threads" in text and "own slot" in text


@pytest.mark.parametrize("bad", [(5, 6), (20_001, 90_000), (3, 99_999)])
def test_the_first_bad_index_is_the_one_reported(bad):
    def function(x, positions, y):
        for i in range(len(y)):
            y[i] = x[positions[i]].exp()

    positions = torch.zeros(100_000, dtype=torch.int64)
    positions[list(bad)] = torch.tensor([77, 88])
    with pytest.raises(IndexError, match="Index 77 "):
        tx.compile(function)(grid(10), positions, grid(100_000))


def test_negative_indices_from_data_count_from_the_end():
    def function(x, positions):
        for i in range(len(positions)):
            x[positions[i]] += x[positions[i] // 2]

    agreeing_text(function, grid(10), torch.arange(-10, 10))


@pytest.mark.parametrize("count", [32, 100, 1001])
def test_the_batch_goes_outside(count):
    text = agreeing_text(by_slices.lorenz_ensemble, grid(count, 3), grid(count), 20, exactly=False)
    assert "an arena of 0 bytes" in text and not re.search(r"^    +launch", text, re.MULTILINE)


def test_a_grid_of_lanes_writes_its_history_in_place():
    def function(x, history):
        for t in range(len(history)):
            x = x * 0.5 + t
            history[t] = x
        return x

    assert not re.search(r"^    +launch", agreeing_text(function, grid(33, 40), grid(12, 33, 40)), re.MULTILINE)


def halve_until_small(x, by):
    done, steps = x < 0, 0
    while not done.all():
        x, steps = torch.where(done, x, x * by), steps + 1
        done = done | (x < 1e-3)
    return x, steps


def halve_with_a_limit(x, by):
    active = x > 0
    for step in range(8 + len(x)):  # noqa: B007
        x = torch.where(active, x * by, x)
        active = active & (x > 1e-3)
        if not active.any():
            break
    return x, step


def halve_all_until_small(x, by):
    while (x > 1e-3).any():
        x = x * by
    return x


def wake_up_again(x, by):
    active = x > 0
    for step in range(8 + len(x)):
        x = torch.where(active, x * by, x)
        active = (x > 1e-3) | (step == 9)
        if not active.any():
            break
    return x


@pytest.mark.parametrize(
    ("function", "stops"),
    [(halve_until_small, True), (halve_with_a_limit, True), (halve_all_until_small, False), (wake_up_again, False)],
)
def test_a_packet_stops_with_its_own_lanes_only_if_they_no_longer_change(function, stops):
    text = agreeing_text(function, grid(300), grid(300) * 0.8)
    assert bool(re.search(r"^    +launch", text, re.MULTILINE)) != stops


@pytest.mark.parametrize("form", ["rows", "backward", "turned", "batch"])
def test_products_are_made_ahead(form):
    def function(h, xs, w):
        for t in range(len(xs))[:: -1 if form == "backward" else 1]:
            h = (h + (w.T @ xs[t] if form == "turned" else xs[t] @ w)).tanh()
        return h

    batch = (2,) * (form == "batch")
    text = agreeing_text(function, grid(*batch, 40), grid(77, *batch, 200) - 0.5, grid(200, 40) - 0.5, exactly=False)
    assert re.search(r"allocate b\d+: float64\[(32, 40|16, 80)\]", text)


def relax(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])


def test_a_stencil_in_place_is_one_kernel_that_shifts_its_loads():
    text = agreeing_text(relax, grid(60, 70), 11)
    assert len(re.findall(r"^    launch", text, re.MULTILINE)) == 1 and "rotate" in text
    assert "shift(" in text or "float64x8" not in text


def test_an_update_of_a_part_needs_no_temporary():
    assert "an arena of 0 bytes" in agreeing_text(by_slices.fdtd, *grid(3, 40, 40), grid(9), exactly=False)


def test_a_write_in_each_branch_copies_nothing():
    assert "an arena of 0 bytes" in agreeing_text(by_elements.knapsack, grid(11, 30), torch.arange(10), grid(10))


def wide_stencil(u, v, steps):
    for _ in range(steps):
        v[3:-2] = 0.5 * (u[:-5] + u[5:])
        u[1:] = v[:-1] - u[1:]


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (relax, [(701, 650)]),
        (by_slices.jacobi_1d, [(500_001,)] * 2),
        (by_slices.wave_3d, [(300, 30, 33)] * 2),
        (wide_stencil, [(2000, 130)] * 2),
    ],
)
def test_stencils_are_blocked_in_time(function, shapes, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        text = agreeing_text(function, *(grid(*shape) + k for k, shape in enumerate(shapes)), 23, exactly=False)
    finally:
        torch.set_num_threads(before)
    assert "blocked" in text


def test_loops_over_elements_are_blocked_in_time():
    a, b = grid(2, 600, 600)
    assert "blocked" in tx.lower(by_elements.jacobi_2d, a, b, 13).kernel_text()
    expected = [a.clone(), b.clone()]
    for new, old in [expected[::-1], expected] * 13:
        near = old[1:-1, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:] + old[2:, 1:-1] + old[:-2, 1:-1]
        new[1:-1, 1:-1] = 0.2 * near
    assert torch.equal(tx.compile(by_elements.jacobi_2d)(a, b, 13), expected[0])


def test_a_periodic_stencil_is_not_blocked():
    def function(u):
        for _ in range(9):
            u = u.roll(1, 0) + u.roll(-1, 0)
        return u

    assert "blocked" not in agreeing_text(function, grid(700, 700))


FACTORISATIONS = {
    "solve": torch.linalg.solve,
    "solve on the right": lambda a, b: torch.linalg.solve(a, b.mT, left=False),
    "adjoint": lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b, adjoint=True),
    "pivots": lambda a, _: torch.linalg.lu_factor(a)[1],
    "inv": lambda a, _: a.inverse(),
    "det": lambda a, _: a.det(),
    "cholesky": lambda a, _: torch.linalg.cholesky(a @ a.mT + a.new_ones(a.shape[-1]).diag(), upper=True),
    "status": lambda a, _: torch.linalg.cholesky_ex(a)[1],
    "triangular": lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
    "unit": lambda a, b: torch.linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True),
}


@pytest.mark.parametrize("name", FACTORISATIONS)
@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (40, 3, 3)])
def test_small_factorisations_are_generated_code(name, shape):
    def function(a, b):
        total = FACTORISATIONS[name](a, b) * 0
        for _ in range(9):
            a = a.flip(-1) + 0.01
            total = total + FACTORISATIONS[name](a, b)
        return total

    text = agreeing_text(function, grid(*shape) - 0.3, grid(*shape[:-1], 2), exactly=False)
    assert "aten::" not in text.partition("loop:")[2]


@pytest.mark.parametrize("batch", [(), (64,)])
def test_a_small_singular_matrix_is_torchs_error(batch):
    def function(a):
        for _ in range(9):
            a = a.inverse() * 0
        return a

    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        tx.compile(function)(grid(*batch, 3, 3))


def test_the_checking_mode_follows_the_passes():
    with overridden(checks_memory=True):
        agreeing_text(by_slices.gram_schmidt, grid(20, 11), grid(11, 11), grid(20, 11) - 0.5, exactly=False)


def test_lanes_that_read_long_rows_stay_inside():
    def settle(x, rows):
        for _ in range(50):
            x = torch.maximum(rows, x[:, None]).mean(1)
        return x

    assert not re.search(r"\+ 1024 \* lane", agreeing_text(settle, grid(96), grid(96, 1024), exactly=False))


@pytest.mark.parametrize("shift", [0, 3, 20, 37])
def test_lanes_whose_indices_may_count_from_the_end(shift):
    def rotate(out, x, shifts):
        for j in range(len(out)):
            out[j] = x[j - shifts[0]] + 1
        return out

    assert has_vectors(agreeing_text(rotate, grid(37), grid(37), torch.tensor([shift])))
