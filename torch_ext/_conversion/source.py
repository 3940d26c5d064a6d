"""Finds the syntax tree of a function, and checks that it is the one that was compiled."""

import __future__

import ast
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

FunctionNode = ast.FunctionDef | ast.Lambda
# What these instructions mention is the same wherever the function stands, unlike its jumps and its calls.
_COMPARED = frozenset(
    (*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare, dis.opmap["BINARY_OP"])
)


class Definition(NamedTuple):
    node: FunctionNode
    owner: str | None  # the class around it, whose name mangles private names


@functools.lru_cache(maxsize=64)
def _definitions_in(text: str) -> dict[int, list[Definition]]:
    """Returns the functions of a file by their first line."""
    found: dict[int, list[Definition]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[tuple[ast.AST, str | None]] = [(ast.parse(text), None)]
    except (SyntaxError, ValueError):
        return found
    while pending:
        node, owner = pending.pop()
        if isinstance(node, FunctionNode):
            line = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(line, []).append(Definition(node, owner))
        owner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]
    return found


def compile_like(node: FunctionNode, owner: str | None, model: types.CodeType) -> types.CodeType:
    """Compiles a function with the free variables, the file and the class of `model`."""
    header = f"def scope({', '.join(model.co_freevars)}): pass"
    module = ast.parse(f"class {owner}:\n {header}" if owner else header)
    scope: Any = module.body[0].body[0] if owner else module.body[0]  # type: ignore[attr-defined]
    scope.body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
    if isinstance(node, ast.FunctionDef) and node.name not in model.co_freevars:
        scope.body.insert(0, ast.Global([node.name]))
    flags = model.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code: types.CodeType = compile(ast.fix_missing_locations(module), model.co_filename, "exec", flags, True)
    for _ in range(3 if owner else 2):
        code = [x for x in code.co_consts if isinstance(x, types.CodeType)][-1]
    return code


def _mentions(code: types.CodeType) -> Iterator[object]:
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _mentions(instruction.argval)
        elif instruction.opcode in _COMPARED and instruction.opname != "STORE_NAME":
            value = instruction.argval
            is_qualified_name = isinstance(value, str) and "<locals>" in value
            yield None if is_qualified_name else value if isinstance(value, frozenset) else repr(value)


def _starts_within(code: types.CodeType, node: FunctionNode) -> bool:
    """Tells apart the lambdas of one line."""
    spans = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    first, last = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    return not isinstance(node, ast.Lambda) or all(first <= start <= last for start in spans)


def definition_of(code: types.CodeType, names: dict[str, object]) -> Definition | None:
    """Returns None if there is no source, or if it has changed since. `names` are the function's globals."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, names))
    actual = list(_mentions(code))
    # An import hook, such as pytest's for assertions, adds variables with names that Python does not allow.
    is_instrumented = any(isinstance(x, str) and x.startswith("'@") for x in actual)
    for definition in _definitions_in(text).get(code.co_firstlineno, ()):
        # Not by name, which a decorator may have changed, as torch's own do.
        is_alike = isinstance(definition.node, ast.Lambda) == (code.co_name == "<lambda>")
        if not (is_alike and _starts_within(code, definition.node)):
            continue
        try:
            expected = list(_mentions(compile_like(*definition, code)))
        except SyntaxError:
            continue
        if expected == actual or (is_instrumented and _names_only(expected) <= set(actual)):
            return definition
    return None


def _names_only(mentions: list[object]) -> set[object]:
    return {x for x in mentions if isinstance(x, str) and x.startswith("'") and x[1:-1].isidentifier()}
