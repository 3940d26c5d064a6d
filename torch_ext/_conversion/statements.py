"""Rewrites statements. Each block of an `if` or a loop becomes a function, which the runtime calls.

The blocks share the function's variables as closure cells. `break`, `continue` and `return` set the variable `.jump`
and leave their block, and what follows a statement that may have jumped is a block too.
"""

import ast
from collections.abc import Sequence
from typing import Any

from torch_ext._conversion import analysis
from torch_ext._conversion.analysis import BREAK, CONTINUE, FALLS_THROUGH, RETURN, Names, Targets
from torch_ext._conversion.expressions import RUNTIME, ExpressionRewriter, load, parameters, runtime, thunk

# No variable of the user's can have these names.
JUMP, RESULT, BLOCK = ".jump", ".result", ".block"
Block = list[ast.stmt]


def _store(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _located(made: Sequence[ast.stmt], model: ast.stmt) -> Block:
    """Gives new statements the first line of the one that they stand for."""
    for statement in made:
        if not hasattr(statement, "lineno"):
            statement.lineno = statement.end_lineno = model.lineno
            statement.col_offset = statement.end_col_offset = model.col_offset
    return list(made)


class StatementRewriter:
    def __init__(self, function: ast.FunctionDef, expressions: ExpressionRewriter, *, has_blocks: bool) -> None:
        """Without `has_blocks` control flow stays as it is, as is needed around `yield` and `locals()`."""
        self._function, self._expressions, self._has_blocks = function, expressions, has_blocks
        self._visit = expressions.visit
        nodes = list(analysis.own_nodes(function.body))
        self._globals = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        self._outer = {name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names}
        self._parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        self._variables = (analysis.bound_names(function.body) | self._parameters) - self._globals - self._outer
        self._private = self._variables - analysis.captured_names(function.body)
        self._depth = 0  # of blocks

    def body(self) -> Block:
        statements = self._function.body
        if not self._has_blocks:
            return self._block(statements)
        last = statements[-1].end_lineno or 0
        end = ast.Return(ast.Constant(None), lineno=last, end_lineno=last, col_offset=0, end_col_offset=0)
        statements = _move_tails([*statements, end])
        self._liveness = analysis.Liveness(statements)
        variables = sorted(self._variables - self._parameters)
        start: Block = [*self._declarations(self._outer), _store(JUMP, ast.Constant(FALLS_THROUGH))]
        start.append(_store(RESULT, runtime("no_value")))
        if variables:  # never runs, but makes them this function's
            start.append(ast.If(ast.Constant(False), [_store(name, ast.Constant(None)) for name in variables], []))
        unbound = ast.Expr(runtime("raise_if_unbound", ast.Constant(tuple(sorted(self._variables)))))  # type: ignore[arg-type]
        handler = ast.ExceptHandler(_runtime_name("NameError"), None, [unbound, ast.Raise(None, None)])
        guarded = ast.Try([*self._block(statements), ast.Return(load(RESULT))], [handler], [], [])
        return _located([*start, guarded], statements[0])

    def _declarations(self, outer: set[str]) -> Block:
        groups = (ast.Global, self._globals), (ast.Nonlocal, outer)
        return [kind(sorted(names)) for kind, names in groups if names]

    def _define(self, block: Sequence[ast.stmt], *, first: ast.stmt | None = None, name: str = BLOCK) -> ast.stmt:
        """Returns the block as a function. `first` takes the function's one argument."""
        shared = (analysis.bound_names([*block, *filter(None, [first])]) - self._globals) | {JUMP, RESULT}
        self._depth += 1
        body = [*self._declarations(shared), *(self._simple(first) if first else []), *self._block(block)]
        self._depth -= 1
        return ast.FunctionDef(name, parameters(*[".item"] * bool(first)), body, [], None)

    def _site(self, node: ast.stmt, assigned: set[str], live: Targets, **facts: Any) -> ast.expr:
        def names(found: Names | set[str]) -> Names:
            return frozenset(map(self._expressions.mangled, found))

        if "live_in_body" in facts:
            facts["live_in_body"] = names(facts["live_in_body"])
        live = {jump: names(found) for jump, found in live.items()}
        return self._expressions.site(node, assigned=names(assigned & self._private), live=live, **facts)

    def _block(self, block: Sequence[ast.stmt]) -> Block:
        made: Block = []
        for position, statement in enumerate(block):
            jumps = self._has_blocks and bool(analysis.blocks_of(statement)) and bool(analysis.jumps_in([statement]))
            made += _located(self._statement(statement), statement)
            if jumps and (rest := block[position + 1 :]):
                return made + self._unless_jumped(rest)
        return made

    def _unless_jumped(self, block: Sequence[ast.stmt]) -> Block:
        site = self._site(block[0], analysis.bound_names(block), self._liveness.after[block[-1]], may_jump=True)
        return _located([self._define(block), ast.Expr(runtime("unless_jumped", load(BLOCK), site))], block[0])

    def _statement(self, node: ast.stmt) -> Block:
        if self._has_blocks:
            if isinstance(node, ast.If):
                return self._if(node)
            if isinstance(node, ast.For | ast.While):
                return self._loop(node)
            if isinstance(node, ast.Break | ast.Continue):
                return [
                    _store(JUMP, ast.Constant(BREAK if isinstance(node, ast.Break) else CONTINUE)),
                    ast.Return(None),
                ]
            if isinstance(node, ast.Return) and self._depth:
                value = self._visit(node.value) if node.value else ast.Constant(None)
                return [_store(RESULT, value), _store(JUMP, ast.Constant(RETURN)), ast.Return(None)]
            if isinstance(node, ast.Global | ast.Nonlocal):
                return [ast.Pass()]
        if isinstance(node, ast.Try):
            return self._try(node)
        if not analysis.blocks_of(node):
            return self._simple(node)
        for part in (node, *getattr(node, "cases", ()), *getattr(node, "handlers", ())):
            for name, value in ast.iter_fields(part):
                if name in ("body", "orelse", "finalbody"):
                    setattr(part, name, self._block(value))
                elif isinstance(value, ast.expr):
                    setattr(
                        part, name, runtime("unpacked", self._visit(value)) if name == "iter" else self._visit(value)
                    )
        for item in getattr(node, "items", ()):
            self._expressions.generic_visit(item)
            item.context_expr = ast.copy_location(runtime("manager", item.context_expr), item.context_expr)
        return [node]

    def _if(self, node: ast.If) -> Block:
        facts = analysis.bound_names([*node.body, *node.orelse]), self._liveness.after[node]
        site = self._site(node, *facts, may_jump=bool(analysis.jumps_in([node])))
        blocks = [self._define(node.body), self._define(node.orelse, name=f"{BLOCK}2")]
        return [
            *blocks,
            ast.Expr(runtime("if_", self._expressions.test(node.test), load(BLOCK), load(f"{BLOCK}2"), site)),
        ]

    def _loop(self, node: ast.For | ast.While) -> Block:
        liveness, is_for = self._liveness, isinstance(node, ast.For)
        assigned = analysis.bound_names([node.target if isinstance(node, ast.For) else node.test, *node.body])
        may_return = RETURN in analysis.jumps_in(node.body)
        may_jump = bool(analysis.jumps_in(node.body) - {CONTINUE})
        site = self._site(
            node,
            assigned,
            liveness.at_test[node],
            live_in_body=liveness.at_body[node],
            may_jump=may_jump,
            may_return=may_return,
        )
        if isinstance(node, ast.For):
            first = _located([ast.Assign([node.target], load(".item"))], node)[0]
            head, body = self._visit(node.iter), self._define(node.body, first=first)
        else:
            head, body = thunk(self._expressions.test(node.test)), self._define(node.body)
        made = [body, ast.Expr(runtime("for_" if is_for else "while_", head, load(BLOCK), site))]
        if not node.orelse:
            return [*made, ast.Expr(runtime("end_loop", load(BLOCK), site))] if may_jump else made
        # The `else` runs unless the loop has jumped, and may itself break out of an outer loop.
        after = liveness.after[node]
        live = {**after, BREAK: after[BREAK] | after[FALLS_THROUGH]}
        site = self._site(node, analysis.bound_names(node.orelse), live, may_jump=True, may_return=may_return)
        return [*made, self._define(node.orelse), ast.Expr(runtime("loop_else", load(BLOCK), site))]

    def _try(self, node: ast.Try) -> Block:
        body_jumps = self._has_blocks and bool(analysis.jumps_in(node.body))
        body, orelse = self._block(node.body), node.orelse
        node.orelse = self._unless_jumped(orelse) if body_jumps and orelse else self._block(orelse)
        node.finalbody = self._block(node.finalbody)
        if not node.handlers:
            node.body = body
            return [node]
        caught = [handler.type or _runtime_name("BaseException") for handler in node.handlers]
        for handler in node.handlers:
            handler.body = self._block(handler.body)
        watch = runtime("handling", thunk(ast.Tuple(caught, ast.Load())))
        node.body = _located([ast.With([ast.withitem(watch, None)], body)], node) if self._has_blocks else body
        node.handlers.insert(0, ast.ExceptHandler(_runtime_name("REFUSALS"), None, [ast.Raise(None, None)]))
        return [node]

    def _simple(self, node: ast.stmt) -> Block:
        visit = self._visit
        if isinstance(node, ast.AnnAssign):
            # A variable of an outer function cannot be annotated.
            if node.value is None:
                return [ast.Pass() if self._has_blocks else node]
            node = ast.copy_location(ast.Assign([node.target], node.value), node)
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.targets[0], ast.Tuple | ast.List)
            and len(node.targets) == 1
        ):
            return [
                ast.copy_location(ast.Assign([visit(node.targets[0])], runtime("unpacked", visit(node.value))), node)
            ]
        if isinstance(node, ast.AugAssign):
            return self._update(node)
        if isinstance(node, ast.Raise) and node.exc:
            return [ast.Raise(runtime("raised", visit(node.exc)), node.cause and visit(node.cause))]
        if isinstance(node, ast.Assert) and self._has_blocks:
            message = [thunk(visit(node.msg))] if node.msg else []
            check = runtime("assert_", self._expressions.test(node.test), self._expressions.site(node), *message)
            return [ast.Expr(check) if __debug__ else ast.Pass()]
        return [visit(node)]

    def _update(self, node: ast.AugAssign) -> Block:
        name, target, visit = ast.Constant(f"In{type(node.op).__name__}"), node.target, self._visit
        if isinstance(target, ast.Name):
            return [_store(target.id, runtime("binary", name, load(target.id), visit(node.value)))]
        owner = _store(".owner", visit(target.value))
        if isinstance(target, ast.Attribute):
            old = runtime("attribute", load(".owner"), ast.Constant(self._expressions.mangled(target.attr)))
            new = runtime("binary", name, old, visit(node.value))
            return [
                owner,
                ast.Assign([ast.Attribute(runtime("Attributes", load(".owner")), target.attr, ast.Store())], new),
            ]
        old = runtime("item_to_update", load(".owner"), load(".index"))
        update = runtime("update_item", load(".owner"), load(".index"), name, old, visit(node.value))
        return [owner, _store(".index", visit(target.slice)), ast.Expr(update)]


def _runtime_name(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(RUNTIME), name, ast.Load())


def _move_tails(block: Block) -> Block:
    """Moves what follows `if test: ...; return` into its `else`, which saves a second branch on `.jump`."""
    for position, statement in enumerate(block):
        rest = block[position + 1 :]
        if isinstance(statement, ast.If) and rest and analysis.jumps_in([statement]):
            leaves = analysis.always_leaves(statement.body), analysis.always_leaves(statement.orelse)
            if any(leaves) and not all(leaves):
                (statement.orelse if leaves[0] else statement.body).extend(rest)
                del block[position + 1 :]
        for inner in analysis.blocks_of(statement):
            _move_tails(inner)
    return block
