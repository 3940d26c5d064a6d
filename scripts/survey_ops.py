"""Runs torch's op_db and each core ATen overload against the CPU, and writes the tables of docs/ops.md.

With an option it only prints what it finds. It fails if any result is wrong, or any error is not a torch_ext.Error.
"""

import argparse
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import core_ops
import op_database
import torch
from op_database import Outcome, Status

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
MARKER = "<!-- scripts/survey-ops writes what follows. -->\n"
WAYS = {"device": op_database.on_device, "compile": op_database.compiled, "xla": op_database.on_xla}
WAYS["symbolic"] = op_database.after_larger_sizes
TITLES = {Status.COMPILED: "Compiled", Status.FALLS_BACK: "Falls back", Status.REFUSED: "Refused"}
TITLES |= {Status.CRASHED: "Crashed", Status.WRONG: "Wrong"}

Outcomes = dict[str, Outcome]


def having(outcomes: Outcomes, *statuses: Status) -> list[str]:
    return sorted((name for name, outcome in outcomes.items() if outcome.status in statuses), key=str.lower)


def share(outcomes: Outcomes, *statuses: Status) -> str:
    count = len(having(outcomes, *statuses))
    return f"{count} of {len(outcomes)} ({count / len(outcomes):.1%})"


def wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name.replace('nn.functional.', 'F.')}`" for name in names) or "None"


def report(entries: Outcomes, core: Outcomes) -> str:
    matching = Status.COMPILED, Status.FALLS_BACK
    without_values = [name for name in having(entries, *matching) if not entries[name].has_values]
    rows = [f"| {title} | {len(having(entries, x))} | {len(having(core, x))} |" for x, title in TITLES.items()]
    parts = [
        f"With torch {torch.__version__.partition('+')[0]}:",
        f"- **{share(entries, *matching)}** of the `op_db` entries match the CPU.\n"
        f"- **{share(core, Status.COMPILED)}** of the core ATen overloads need no fallback.",
        "\n".join(["| | `op_db` entries | Core overloads |", "|---|---|---|", *rows]),
        wrapped(f"The core overloads that are not compiled: {listed(having(core, *list(Status)[1:]))}."),
        wrapped(
            f"Of the entries that match, {len(without_values)} draw random numbers or leave values undefined, and are "
            f"compared by shape and dtype where they do: {listed(without_values)}."
        ),
    ]
    for status, title in reversed(TITLES.items()):
        if names := having(entries, status):
            parts += [f"### {title}", wrapped(f"{listed(names)}.")]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=WAYS, default="device")
    parser.add_argument("--dtype", default="float32", help="of the op_db entries")
    parser.add_argument("--samples", type=int, help="at most so many for each entry")
    parser.add_argument("--only", default="", help="the entries whose names contain this")
    options = parser.parse_args()
    way, dtype = WAYS[options.way], getattr(torch, options.dtype, None)
    chosen = [op for op in op_database.entries(dtype) if options.only in op.full_name]
    if not chosen:
        parser.error("no entry has this name and dtype")

    torch.manual_seed(0)
    entries = {op.full_name: op_database.run_entry(way, op, dtype, most_samples=options.samples) for op in chosen}
    core = {name: core_ops.run_overload(name, way) for name in core_ops.OVERLOADS}
    text = report(entries, core)
    print(text)
    if options == parser.parse_args([]):
        PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + text)
    faults = [(name, x) for name, x in (*entries.items(), *core.items()) if x.status > Status.REFUSED]
    for name, outcome in faults:
        print(f"{TITLES[outcome.status]}: {name}: {outcome.reason}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
