"""`torch-ext plan`."""

import argparse
import contextlib
import math
import os
import reprlib
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from torch_ext._base.errors import Error
from torch_ext._planner import output_files
from torch_ext._planner.buffer import LARGEST
from torch_ext._planner.csv_reader import read_table
from torch_ext._planner.csv_writer import csv_text
from torch_ext._planner.errors import FileAccessError
from torch_ext._planner.packing import SECONDS_TO_FIT, SECONDS_TO_MINIMISE, Plan, Progress, search, seconds_allowed
from torch_ext._planner.picture import svg_text

_CAPACITY_NOT_MET, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def _bytes(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 <= int(text) <= LARGEST:
            return int(text)
    raise argparse.ArgumentTypeError(f"{reprlib.repr(text)} is not a whole number of bytes from 0 to 2^63 - 1")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{reprlib.repr(text)} is not 0 or more seconds")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = "Gives buffers offsets, so that no two hold the same byte at the same time."
    parser.epilog = (
        f"The exit status is {_CAPACITY_NOT_MET} if the capacity is not met, and {_BAD_INPUT} for bad input. "
        "The files hold the lowest plan that was found, whether or not it fits."
    )
    parser.add_argument("file", metavar="FILE.csv", help="MiniMalloc's format: the columns id, lower, upper and size")
    parser.add_argument(
        "--capacity", type=_bytes, metavar="N", help="stop at a plan within N bytes; by default, find the lowest"
    )
    parser.add_argument(
        "--time-limit",
        type=_seconds,
        metavar="S",
        help=f"seconds to search; by default {SECONDS_TO_FIT:g} with a capacity, and {SECONDS_TO_MINIMISE:g} without",
    )
    parser.add_argument("--output", type=Path, metavar="OUT.csv", help="write the table with an offset column")
    parser.add_argument("--svg", type=Path, metavar="OUT.svg", help="draw time against offset")
    parser.set_defaults(run=_run)


def _complain(message: object) -> None:
    print(f"torch-ext: {message}", file=sys.stderr)


def _describe(height: int, lower_bound: int) -> str:
    excess = f" ({height / lower_bound - 1:.3%} above it)" if height > lower_bound > 0 else ""
    return f"height {height}, lower bound {lower_bound}{excess}"


@contextlib.contextmanager
def _progress_line(seconds: float) -> Iterator[Progress | None]:
    """Shows one line on a terminal, which is rewritten, and erased at the end."""
    if not sys.stderr.isatty():
        yield None
        return
    start = time.monotonic()
    limit = f" of {seconds:g}" if math.isfinite(seconds) else ""

    def rewrite(text: str) -> None:
        print(f"\r{text[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", file=sys.stderr, flush=True)

    def show(height: int | None, lower_bound: int) -> None:
        state = "making a first plan" if height is None else _describe(height, lower_bound)
        rewrite(f"{time.monotonic() - start:.1f}{limit} s: {state}")

    try:
        show(None, 0)
        yield show
    finally:
        rewrite("")


def _plan_and_write(arguments: argparse.Namespace) -> Plan:
    buffers, ignored_columns = read_table(arguments.file)
    for name in ignored_columns:
        _complain(f"the column {reprlib.repr(name)} is ignored")
    if arguments.svg and os.path.realpath(arguments.svg) in map(
        os.path.realpath, filter(None, [arguments.output, arguments.file])
    ):
        raise FileAccessError(f"--svg would overwrite the table {arguments.svg}.")
    for path in filter(None, [arguments.output, arguments.svg]):
        output_files.check_writable(path)

    with _progress_line(seconds_allowed(arguments.capacity, arguments.time_limit)) as progress:
        plan = search(buffers, arguments.capacity, arguments.time_limit, progress)

    texts = {}
    if arguments.output:
        texts[arguments.output] = csv_text(buffers, plan.offsets)
    if arguments.svg:
        texts[arguments.svg] = svg_text(buffers, plan, arguments.capacity)
    output_files.write_all(texts)
    return plan


def _run(arguments: argparse.Namespace) -> int:
    try:
        plan = _plan_and_write(arguments)
    except Error as error:
        _complain(error)
        return _BAD_INPUT
    except KeyboardInterrupt:
        _complain("interrupted")
        return _INTERRUPTED
    print(f"{plan.status}: {len(plan.offsets)} buffers, {_describe(plan.height, plan.lower_bound)}")
    if arguments.capacity is None or plan.height <= arguments.capacity:
        return 0
    if plan.status == "infeasible":
        _complain(f"no plan fits the capacity of {arguments.capacity} bytes")
    else:
        _complain(f"no plan within {arguments.capacity} bytes was found in time; a longer --time-limit may find one")
    return _CAPACITY_NOT_MET
