"""What the rewriter needs to know of a function: its variables, its jumps, and where each variable is live."""

import ast
from collections.abc import Iterable, Iterator, Sequence

# How a block ends.
FALLS_THROUGH, CONTINUE, BREAK, RETURN = range(4)
Names = frozenset[str]
Targets = dict[int, Names]  # the live variables, by where control goes

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_JUMPS = {ast.Continue: CONTINUE, ast.Break: BREAK, ast.Return: RETURN}


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Walks the trees, but not the bodies of the functions and classes in them."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        body = node.body if isinstance(node, _SCOPES) else []
        inside = body if isinstance(body, list) else [body]
        pending += [child for child in ast.iter_child_nodes(node) if not any(child is x for x in inside)]


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Returns the variables of this scope that the trees assign or delete."""
    found, targets = set(), set()
    for node in own_nodes(nodes):
        if isinstance(node, ast.comprehension):
            targets |= set(ast.walk(node.target))
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in targets:
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping) and node.rest:
            found.add(node.rest)
        elif isinstance(node, (*_SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            found |= {name} if (name := getattr(node, "name", None)) else set()
    return found


def read_names(*nodes: ast.AST | None) -> Names:
    """Returns a superset of the variables that the trees read."""
    found: set[str] = set()
    for node in filter(None, nodes):
        if isinstance(node, ast.Name):
            found |= set() if isinstance(node.ctx, ast.Store) else {node.id}
        elif isinstance(node, COMPREHENSIONS):
            own = {x.id for part in node.generators for x in ast.walk(part.target) if isinstance(x, ast.Name)}
            found |= (read_names(*ast.iter_child_nodes(node)) - own) | read_names(node.generators[0].iter)
        else:
            found |= read_names(*ast.iter_child_nodes(node))
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                found.add(node.target.id)
    return frozenset(found)


def captured_names(body: Sequence[ast.stmt]) -> Names:
    """Returns the variables that an inner function may read or assign at any later time."""
    nodes = list(own_nodes(body))
    consumed = {node.args[0] for node in nodes if isinstance(node, ast.Call) and is_reduction(node)}
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, _SCOPES) or (isinstance(node, ast.GeneratorExp) and node not in consumed):
            own = set()
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                own = {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)}
                own |= bound_names(node.body) if isinstance(node.body, list) else set()
            found |= read_names(node) - own
            found |= {name for x in ast.walk(node) if isinstance(x, ast.Nonlocal) for name in x.names}
    return frozenset(found)


def is_reduction(call: ast.Call) -> bool:
    """Returns whether it looks like a built-in that uses up a generator expression at once."""
    is_known = isinstance(call.func, ast.Name) and call.func.id in ("sum", "min", "max", "any", "all", "list", "tuple")
    return is_known and bool(call.args) and isinstance(call.args[0], ast.GeneratorExp)


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, _SCOPES):
        return []
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [block for part in parts for name in ("body", "orelse", "finalbody") if (block := getattr(part, name, None))]


def jumps_in(block: Sequence[ast.stmt]) -> set[int]:
    """Returns the ways in which control may leave the block early."""
    found = set()
    for statement in block:
        if type(statement) in _JUMPS:
            found.add(_JUMPS[type(statement)])
        elif isinstance(statement, ast.For | ast.While):
            found |= (jumps_in(statement.body) & {RETURN}) | jumps_in(statement.orelse)
        else:
            found = found.union(*map(jumps_in, blocks_of(statement)))
    return found


def always_leaves(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return always_leaves(last.body) and always_leaves(last.orelse)
    return isinstance(last, (*_JUMPS, ast.Raise))


class Liveness:
    """A variable that is not live is never read before it is assigned, so no loop or branch need carry it."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.after: dict[ast.stmt, Targets] = {}
        self.at_test: dict[ast.stmt, Targets] = {}  # of a loop: where its body leads
        self.at_body: dict[ast.stmt, Names] = {}  # of a loop: as a step starts
        self._block(body, dict.fromkeys(range(4), frozenset()), frozenset())

    def _block(self, block: Sequence[ast.stmt], targets: Targets, always: Names) -> Names:
        live = targets[FALLS_THROUGH]
        for statement in reversed(block):
            self.after[statement] = {jump: names | always for jump, names in (targets | {FALLS_THROUGH: live}).items()}
            live = self._statement(statement, self.after[statement], always) | always
        return live

    def _statement(self, node: ast.stmt, targets: Targets, always: Names) -> Names:
        if type(node) in _JUMPS:
            return targets[_JUMPS[type(node)]] | read_names(node)
        if isinstance(node, ast.Raise):
            return read_names(node)
        if isinstance(node, ast.If):
            live = self._block(node.body, targets, always) | self._block(node.orelse, targets, always)
            return self._before(node.test, live)
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, targets, always)
        if blocks := blocks_of(node):
            # An exception can leave at any point, and a context manager can swallow it.
            everything = (
                targets[FALLS_THROUGH] if isinstance(node, ast.With) and not _is_torch_context(node) else frozenset()
            )
            if not isinstance(node, ast.With):
                everything = read_names(node).union(*targets.values())
            live = frozenset().union(*(self._block(block, targets, always | everything) for block in blocks))
            return live | everything | read_names(*getattr(node, "items", ()))
        is_assignment = isinstance(node, ast.Assign) or (isinstance(node, ast.AnnAssign) and node.value is not None)
        assigned = bound_names(getattr(node, "targets", None) or [node.target]) if is_assignment else set()  # type: ignore[attr-defined]
        return (targets[FALLS_THROUGH] - assigned) | read_names(node)

    @staticmethod
    def _before(test: ast.expr, live: Names) -> Names:
        """Returns what is live before a test. An assignment at its very start always happens."""
        first = test
        while isinstance(first, ast.Compare | ast.BoolOp):
            first = first.left if isinstance(first, ast.Compare) else first.values[0]
        return (live - {first.target.id} if isinstance(first, ast.NamedExpr) else live) | read_names(test)

    def _loop(self, node: ast.For | ast.While, targets: Targets, always: Names) -> Names:
        at_exit = self._block(node.orelse, targets, always)
        is_endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value
        head: Names = frozenset()
        while True:
            inner = {FALLS_THROUGH: head, CONTINUE: head, BREAK: targets[FALLS_THROUGH], RETURN: targets[RETURN]}
            at_body = self._block(node.body, inner, always)
            if isinstance(node, ast.For):
                at_body = (at_body - bound_names([node.target])) | read_names(node.target) | always
            after_test = at_body if is_endless else at_body | at_exit
            grown = head | (self._before(node.test, after_test) if isinstance(node, ast.While) else after_test)
            if grown == head:
                break
            head = grown
        self.at_body[node], self.at_test[node] = at_body, inner | {FALLS_THROUGH: after_test, CONTINUE: head}
        return head | read_names(node.iter) if isinstance(node, ast.For) else head


def _is_torch_context(node: ast.With) -> bool:
    """Returns whether it reads as one of torch's modes, which never swallow an exception."""
    return all(ast.unparse(item.context_expr).startswith("torch.") for item in node.items)
