"""Random CSV files for the planner: as a spreadsheet may save them, and then damaged."""

import contextlib
import csv
import io
import random
import tempfile
import xml.etree.ElementTree as ElementTree
from pathlib import Path

from naive_packing import assert_valid

import torch_ext as tx
from torch_ext._cli import main

_LETTERS = "abZ09 _,;|\t\"'<>&=#-\\é€\n"
_JUNK = [b"", b"\xff", *(mark.encode() for mark in '",;\n\r\0-@:. \x0b\x1a\ufeff\u0663'), b"e9", b"id", b"end"]
_JUNK += [b"9" * 18, b"9223372036854775807", b"-9223372036854775807", b"9" * 5000]


def _random_buffer(rng, number):
    lower, size = rng.randint(-3, 12), rng.choice([0, 1, 8, 100, 4096])
    upper = lower + rng.randint(0, 8)
    start, end = sorted(rng.randint(lower, upper) for _ in range(2))
    window = sorted(rng.randint(0, size) for _ in range(2))
    gaps = rng.choice([[], [], [(start, end)], [(start, end, *window)]])
    name = f"b{''.join(rng.choices(_LETTERS, k=rng.randint(0, 4)))}_{number}"
    return tx.planner.Buffer(name, lower, upper, size, rng.choice([1, 1, 4, 64]), gaps=gaps)


def _saved(rng, buffers):
    columns = rng.sample(["id", "lower", "upper", "size", "alignment", "gaps", "note"], 7)
    text, ending = io.StringIO(), rng.choice(["\n", "\r\n"])
    text.write(rng.choice(["", "", f"Buffers of a run{ending}"]))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=rng.choice(",;\t|"), lineterminator=ending, quoting=quoting)
    writer.writerow(map(rng.choice([str.lower, str.upper, str.title]), columns))
    for buffer in buffers:
        gaps = " ".join(("{}-{}" if len(gap) == 2 else "{}-{}@{}:{}").format(*gap) for gap in buffer.gaps)
        writer.writerow(gaps if name == "gaps" else getattr(buffer, name, "") for name in columns)
        text.write(ending * (rng.random() < 0.1))
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def _damaged(rng, data):
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        start = rng.randrange(rng.choice([0, len(data) // 2]), len(data) + 1)
        inserted = rng.choice([rng.choice(_JUNK), rng.randbytes(1), data[start // 2 : start], b"%d" % rng.randrange(9)])
        data = data[:start] + inserted + data[start + rng.choice([0, 0, 1, 3, len(data)]) :]
    return data


def check_file(seed):
    """A sound file reads as written. A damaged one is refused by name, or gives a valid plan that reads back."""
    rng = random.Random(seed)
    buffers = [_random_buffer(rng, number) for number in range(rng.randint(0, 6))]
    with tempfile.TemporaryDirectory() as folder:
        path, output, picture = (Path(folder, name) for name in ("in.csv", "out.csv", "out.svg"))
        path.write_bytes(data := _saved(rng, buffers))
        assert tx.planner.read_csv(path) == buffers, data

        path.write_bytes(data := _damaged(rng, data))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(complaint := io.StringIO()):
            status = main(["plan", str(path), "--time-limit", "0.01", "--output", str(output), "--svg", str(picture)])
        if status:
            assert status == 2 and complaint.getvalue() and list(Path(folder).iterdir()) == [path], data
            return "refused"
        given, solved = tx.planner.read_csv(path), tx.planner.read_csv(output)
        assert [(b.id, b.lower, b.upper, b.size, b.gaps) for b in given] == [
            (b.id, b.lower, b.upper, b.size, b.gaps) for b in solved
        ], data
        assert_valid(given, {b.id: b.offset for b in solved}, max((b.offset + b.size for b in solved), default=0))
        ElementTree.parse(picture)
    return "planned"
