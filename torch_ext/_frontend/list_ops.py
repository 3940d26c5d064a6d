"""`torch-ext ops`, which lists the composites."""

import argparse
import importlib
import inspect
import itertools
import os
import sys
import textwrap

from torch_ext._library import printing  # noqa: F401 (no rule of the op table leads to its composite)
from torch_ext._library.registry import Definition, registry


def _describe(definition: Definition) -> str:
    parameters = inspect.signature(definition.body).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    heading = (
        f"  {definition.name}{bare}  version {definition.version}" + ", has a side effect" * definition.side_effect
    )
    return f"{heading}\n{textwrap.indent(definition.meaning or '(no meaning is stated)', ' ' * 6)}"


def list_ops(arguments: argparse.Namespace) -> int:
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
