"""Rewrites expressions as calls of the runtime."""

import ast
import copy
import dataclasses
from typing import Any

from torch_ext._conversion.analysis import Names, Targets, is_reduction, own_nodes

RUNTIME = "\0runtime"  # a constant, which is replaced in the compiled code
FRAME_READERS = frozenset(("locals", "vars", "eval", "exec", "dir", "globals", "breakpoint"))


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One loop or branch of the source."""

    file: str
    line: int
    assigned: Names = frozenset()  # the function's own variables that it may assign, if nothing else can see them
    live: Targets = dataclasses.field(default_factory=dict)  # after a branch, or where a loop's step leads
    live_in_body: Names = frozenset()  # as a step starts
    may_jump: bool = False  # for a loop: whether it may break or return
    may_return: bool = False


def runtime(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Constant(RUNTIME), name, ast.Load()), list(args), [])


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def thunk(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(parameters(*names), body)


class ExpressionRewriter(ast.NodeTransformer):
    """Leaves inner functions and classes as they are: each is converted when it is first called."""

    def __init__(self, file: str, owner: str | None, first_parameter: str | None, *, has_thunks: bool) -> None:
        """Without `has_thunks` no expression moves into a lambda, as is needed around `yield` and `locals()`."""
        self.sites: list[Site] = []
        self._file, self._owner, self._first_parameter = file, owner, first_parameter
        self._has_thunks = has_thunks

    def site(self, node: ast.stmt | ast.expr, **facts: Any) -> ast.Constant:
        self.sites.append(Site(self._file, node.lineno, **facts))
        return ast.Constant(f"{RUNTIME}{len(self.sites) - 1}")

    def mangled(self, name: str) -> str:
        is_private = self._owner and name.startswith("__") and not name.endswith("__")
        return f"_{self._owner.lstrip('_')}{name}" if self._owner and is_private else name

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.pattern):
            return node
        return ast.copy_location(super().visit(node), node)

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrites an expression of which only the truth is used."""
        if isinstance(node, ast.BoolOp) and self._has_thunks:
            made = self._chain(node, [self.test(value) for value in node.values])
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            made = runtime("not_", self.test(node.operand))
        else:
            made = runtime("truth", self.visit(node), self.site(node))
        return ast.copy_location(made, node)

    def _chain(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        result = values[-1]
        for value in reversed(values[:-1]):
            result = runtime("and_" if isinstance(node.op, ast.And) else "or_", value, thunk(result), self.site(node))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._chain(node, list(map(self.visit, node.values))) if self._has_thunks else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not self._has_thunks:
            return self.generic_visit(node)
        branches = thunk(self.visit(node.body)), thunk(self.visit(node.orelse))
        return runtime("choose", self.test(node.test), *branches, self.site(node))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.test(node) if isinstance(node.op, ast.Not) else self._unary(node)

    def _unary(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.operand, ast.Constant):
            return node
        return runtime("unary", ast.Constant(type(node.op).__name__), self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return runtime("binary", ast.Constant(type(node.op).__name__), self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> Any:
        names = [type(op).__name__ for op in node.ops]
        if len(names) == 1:
            return runtime("binary", ast.Constant(names[0]), self.visit(node.left), self.visit(node.comparators[0]))
        if not self._has_thunks:
            return self.generic_visit(node)
        rest = [thunk(self.visit(operand)) for operand in node.comparators]
        return runtime("compare", self.site(node), ast.Constant(tuple(names)), self.visit(node.left), *rest)  # type: ignore[arg-type]

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        # Inside a lambda, := would make a variable of the lambda's.
        if not self._has_thunks:
            return self.generic_visit(node)
        return runtime("assign", thunk(load(node.target.id)), self.visit(node.value))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if not isinstance(node.ctx, ast.Load):
            return ast.Attribute(runtime("Attributes", self.visit(node.value)), node.attr, node.ctx)
        return runtime("attribute", self.visit(node.value), ast.Constant(self.mangled(node.attr)))

    def visit_Slice(self, node: ast.Slice) -> Any:
        return runtime(
            "slice", *(self.visit(x) if x else ast.Constant(None) for x in (node.lower, node.upper, node.step))
        )

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        value, index = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.ctx, ast.Load):
            return runtime("item", value, index)
        return ast.Subscript(runtime("Items", value), index, node.ctx)

    def visit_Starred(self, node: ast.Starred) -> Any:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        return ast.Starred(runtime("unpacked", self.visit(node.value)), node.ctx)

    def visit_List(self, node: ast.List) -> Any:
        node.elts = [
            ast.Starred(runtime("spliced", self.visit(x.value)), x.ctx)
            if isinstance(x, ast.Starred) and isinstance(x.ctx, ast.Load)
            else self.visit(x)
            for x in node.elts
        ]
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        return runtime("text", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        spec = self.visit(node.format_spec) if node.format_spec else ast.Constant("")
        return runtime("field", self.visit(node.value), ast.Constant(node.conversion), spec)

    def visit_Call(self, node: ast.Call) -> Any:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name == "super" and not node.args and self._first_parameter and self._owner:
            return ast.Call(node.func, [load("__class__"), load(self._first_parameter)], [])
        if name in FRAME_READERS:
            return self.generic_visit(node)
        if is_reduction(node) and self._can_stage(generator := node.args[0]) and not node.keywords:
            assert isinstance(generator, ast.GeneratorExp)
            native = copy.deepcopy(generator)
            native.generators[0].iter = load(".items")
            parts = self._loops(generator, [generator.elt])
            self.generic_visit(native)
            return runtime("reduce", node.func, thunk(native, ".items"), *parts, *map(self.visit, node.args[1:]))
        self.generic_visit(node)
        node.func = ast.copy_location(runtime("callee", node.func), node)
        return node

    def _can_stage(self, node: Any) -> bool:
        # A closure over the loop's variable would see one for each step, where Python has one in all.
        inner = [x for x in own_nodes(ast.iter_child_nodes(node)) if isinstance(x, ast.Lambda | ast.Await)]
        return self._has_thunks and not inner and not any(part.is_async for part in node.generators)

    def _loops(self, node: Any, values: list[ast.expr]) -> list[ast.expr]:
        """Returns the first iterable, and a function that gives each of the comprehension's values to `.out`."""
        body: ast.expr = ast.Call(ast.Attribute(load(".out"), "add", ast.Load()), list(map(self.visit, values)), [])
        for part in reversed(node.generators):
            for condition in reversed(part.ifs):
                body = runtime("choose", self.test(condition), thunk(body), thunk(ast.Constant(None)), self.site(node))
            # A comprehension over one item binds the target, which may be any pattern.
            single = ast.comprehension(part.target, ast.Tuple([load(".item")], ast.Load()), [], 0)
            items = load(".items") if part is node.generators[0] else self.visit(part.iter)
            body = runtime("each", items, thunk(ast.ListComp(body, [single]), ".item"), load(".out"), self.site(node))
        return [self.visit(node.generators[0].iter), thunk(body, ".items", ".out")]

    def _comprehension(self, node: Any, kind: str, values: list[ast.expr]) -> Any:
        if not self._can_stage(node):
            return self.generic_visit(node)
        return runtime("collect", ast.Constant(kind), *self._loops(node, values))

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        return self._comprehension(node, "list", [node.elt])

    def visit_DictComp(self, node: ast.DictComp) -> Any:
        return self._comprehension(node, "dict", [node.key, node.value])

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        self.generic_visit(node)
        node.iter = node.iter if node.is_async else ast.copy_location(runtime("unpacked", node.iter), node.iter)
        return node
