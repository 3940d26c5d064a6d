"""The `torch-ext` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

# Beautiful Soup decodes CSV files. Its CSS selectors, which are optional, would take a quarter of the command's time.
with warnings.catch_warnings(action="ignore"):
    sys.modules.setdefault("soupsieve", None)  # type: ignore[arg-type]
    from torch_ext._planner import command as plan_command

    if sys.modules["soupsieve"] is None:
        del sys.modules["soupsieve"]


def _list_ops(arguments: argparse.Namespace) -> int:
    from torch_ext._frontend.list_ops import list_ops  # it loads torch, which `plan` does without

    return list_ops(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch-ext", description="Tools of torch_ext.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    ops = commands.add_parser("ops", help="list the composite ops: operands, then attributes after the *")
    ops.add_argument("namespace", nargs="?", help="list only this one")
    ops.add_argument(
        "--import", dest="imports", action="append", default=[], metavar="MODULE", help="one that defines more ops"
    )
    ops.set_defaults(run=_list_ops)
    plan_command.declare(commands.add_parser("plan", help="give offsets to the buffers of a CSV file"))
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python would fail again in flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status
