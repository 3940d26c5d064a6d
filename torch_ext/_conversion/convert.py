"""Converts a function, once for each code object. File names and line numbers stay, so tracebacks and pdb work."""

import ast
import copy
import inspect
import types
import weakref
from typing import Any

from torch_ext._conversion import analysis
from torch_ext._conversion.expressions import RUNTIME, ExpressionRewriter
from torch_ext._conversion.matches import MatchRewriter
from torch_ext._conversion.source import Definition, compile_like, definition_of
from torch_ext._conversion.statements import BLOCK, StatementRewriter

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# By the id of the original code: a reference that keeps the entry honest, and the converted code or None.
_converted: dict[int, tuple[weakref.ref[types.CodeType], types.CodeType | None]] = {}


def _can_have_blocks(function: ast.FunctionDef) -> bool:
    for node in analysis.own_nodes(function.body):
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.TryStar):
            return False
        name = node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None
        if name in ("eval", "exec") or (name in ("locals", "vars", "dir") and not getattr(node, "args", None)):
            return False
        # A `finally` may run while a jump is under way, which its own loops and jumps would mistake for theirs.
        cleanup = analysis.own_nodes(node.finalbody) if isinstance(node, ast.Try) else ()
        if any(isinstance(x, ast.For | ast.While | ast.Return | ast.Break | ast.Continue) for x in cleanup):
            return False
    return True


def _rewrite(definition: Definition, original: types.CodeType, runtime: object) -> types.CodeType:
    node = copy.deepcopy(definition.node)
    if isinstance(node, ast.Lambda):
        body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node.body)]
        node = ast.copy_location(ast.FunctionDef("_lambda", node.args, body, [], None), node)
    assert isinstance(node, ast.FunctionDef)
    has_blocks = _can_have_blocks(node)
    if has_blocks:
        MatchRewriter().visit(node)
    first = next((x.arg for x in (*node.args.posonlyargs, *node.args.args)), None)
    has_class = "__class__" in original.co_freevars
    expressions = ExpressionRewriter(
        original.co_filename, definition.owner, first if has_class else None, has_thunks=has_blocks
    )
    node.body = StatementRewriter(node, expressions, has_blocks=has_blocks).body()
    for part in ast.walk(ast.fix_missing_locations(node)):
        # Python gives a method's call the line on which the method's name ends.
        if isinstance(part, ast.Attribute) and isinstance(part.value, ast.Constant) and part.value.value == RUNTIME:
            part.end_lineno, part.end_col_offset = part.lineno, part.col_offset
    constants: dict[Any, Any] = {RUNTIME: runtime} | {f"{RUNTIME}{k}": x for k, x in enumerate(expressions.sites)}

    def finish(code: types.CodeType, qualified: str) -> types.CodeType:
        """Puts in the runtime and the sites, and gives blocks the name of their function."""
        is_block = code.co_name.startswith(BLOCK)
        name = original.co_name if is_block or code is compiled else code.co_name
        qualified = qualified if is_block or code is compiled else f"{qualified}.<locals>.{name}"
        held = [
            finish(x, qualified) if isinstance(x, types.CodeType) else constants.get(x, x) if type(x) is str else x
            for x in code.co_consts
        ]
        return code.replace(co_name=name, co_qualname=qualified, co_consts=tuple(held))

    compiled = compile_like(node, definition.owner, original)
    return finish(compiled, original.co_qualname)


def converted_code(function: types.FunctionType, runtime: object) -> types.CodeType | None:
    """Returns None for a function that must run as it is: one without source, or a coroutine."""
    code = function.__code__
    known = _converted.get(id(code))
    if known is None or known[0]() is not code:
        definition = None if code.co_flags & _ASYNC else definition_of(code, function.__globals__)
        try:
            made = definition and _rewrite(definition, code, runtime)
        except RecursionError:  # an expression or a chain of `elif` that is too long to walk
            made = None
        key, table = id(code), _converted
        known = _converted[key] = weakref.ref(code, lambda _: table.pop(key, None)), made
    return known[1]


def convert(function: types.FunctionType, runtime: object) -> types.FunctionType | None:
    """Returns a function with the same globals, defaults and closure, whose code calls `runtime`."""
    code = converted_code(function, runtime)
    if code is None:
        return None
    closure = function.__closure__
    if closure and code.co_freevars != function.__code__.co_freevars:
        cells = dict(zip(function.__code__.co_freevars, closure, strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
    made = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
    return made
