"""The `torch-ext` command."""

import argparse
import importlib
import inspect
import itertools
import os
import sys
import textwrap
from collections.abc import Sequence

from torch_ext._composites.registry import Definition, registry
from torch_ext._planner import command as plan_command


def _describe(definition: Definition) -> str:
    parameters = inspect.signature(definition.body).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    heading = (
        f"  {definition.name}{bare}  version {definition.version}" + ", has a side effect" * definition.side_effect
    )
    return f"{heading}\n{textwrap.indent(definition.meaning or '(no meaning is stated)', ' ' * 6)}"


def _list_ops(arguments: argparse.Namespace) -> int:
    sys.path.insert(0, os.getcwd())
    for module in arguments.imports:
        try:
            importlib.import_module(module)
        except ImportError as error:
            print(f"torch-ext: cannot import {module}: {error}", file=sys.stderr)
            return 2
    definitions = [definition for _, definition in sorted(registry.definitions.items())]
    shown = [definition for definition in definitions if arguments.namespace in (None, definition.namespace)]
    if not shown:
        print(f"torch-ext: no op is in the namespace {arguments.namespace}. Is an --import missing?", file=sys.stderr)
        return 1
    for namespace, members in itertools.groupby(shown, key=lambda definition: definition.namespace):
        print("\n".join([namespace, *map(_describe, members)]))
    return 0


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
