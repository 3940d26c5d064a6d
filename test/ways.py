"""The ways in which a test's `program(control_flow, *arguments)` can run."""

import torch_ext as tx


def directly(program, *arguments):
    return program(tx, *arguments)


def compiled(program, *arguments):
    return tx.compile(lambda *inner: program(tx, *inner))(*arguments)


WAYS = {"cpu": directly, "compiled": compiled}
