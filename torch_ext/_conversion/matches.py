"""Rewrites a `match` on plain values as a chain of `if`, which can be staged."""

import ast
from typing import Any

_SUBJECT = ".subject"


def _test_of(pattern: ast.pattern) -> ast.expr | None:
    """Returns None for a pattern that takes a value apart, or binds a name."""
    subject = ast.Name(_SUBJECT, ast.Load())
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(subject, [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchSingleton):
        return ast.Compare(subject, [ast.Is()], [ast.Constant(pattern.value)])
    if isinstance(pattern, ast.MatchOr):
        tests = list(filter(None, map(_test_of, pattern.patterns)))
        return ast.BoolOp(ast.Or(), tests) if len(tests) == len(pattern.patterns) else None
    return ast.Constant(True) if isinstance(pattern, ast.MatchAs) and pattern.name is None else None


class MatchRewriter(ast.NodeTransformer):
    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        chain: list[ast.stmt] = []
        for case in reversed(node.cases):
            test = _test_of(case.pattern)
            if test is None:
                return node
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            chain = [ast.fix_missing_locations(ast.copy_location(ast.If(test, case.body, chain), case.pattern))]
        store = ast.Assign([ast.Name(_SUBJECT, ast.Store())], node.subject)
        return [ast.fix_missing_locations(ast.copy_location(store, node.subject)), *chain]
