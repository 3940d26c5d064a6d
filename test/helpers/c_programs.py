"""Links an exported program with a small C driver, and runs it here or under qemu."""

import math
import platform
import re
import shutil
import subprocess

import pytest
import torch
from torch.utils._pytree import tree_leaves

from torch_ext._backend.processors import X86_LEVELS, this_processor

_CROSS_COMPILER, _ARM_LIBRARIES = "aarch64-linux-gnu-gcc", "/usr/aarch64-linux-gnu"
IS_X86 = platform.machine() == "x86_64"
_HAS_QEMU = bool(IS_X86 and shutil.which(_CROSS_COMPILER) and shutil.which("qemu-aarch64"))
needs_qemu = pytest.mark.skipif(not _HAS_QEMU, reason="scripts/setup-arm installs the cross compiler and qemu")
# Those whose code can run here.
_LEVELS = X86_LEVELS[: X86_LEVELS.index(this_processor().level) + 1] if IS_X86 else ()
TARGETS = [level for level in _LEVELS if level != "x86-64-v2"] + ["aarch64"] * (_HAS_QEMU or not IS_X86)
WITH_THREADS = "own.parallel_for = on_threads, own.pool = &calls, own.threads = 3, context = &own;"
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]

# Each buffer ends where a page that cannot be touched begins, as ASan does not see into generated code.
_DRIVER = r"""
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include "model.h"

void *fenced(size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
    void *exact = NULL;
    return posix_memalign(&exact, 64, bytes) == 0 ? memset(exact, 0xFF, bytes) : NULL;
#else
    const size_t page = 1 << 16, rounded = (bytes + page - 1) / page * page;
    char *all = mmap(NULL, rounded + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(all + page, rounded, PROT_READ | PROT_WRITE);
    return memset(all + page + rounded - bytes, 0xFF, bytes);
#endif
}

void *input(size_t bytes) {
    void *memory = fenced(bytes);
    if (fread(memory, 1, bytes, stdin) != bytes) abort();
    return memory;
}

typedef struct { void (*task)(void *, int64_t); void *data; int64_t k; } share;
static void *run_share(void *given) {
    share *own = given;
    own->task(own->data, own->k);
    return NULL;
}

void on_threads(void *calls, void (*task)(void *, int64_t), void *data, int64_t count) {
    pthread_t threads[8];
    share shares[8];
    ++*(int *)calls;
    for (int64_t k = 0; k < count; ++k) {
        shares[k] = (share){task, data, k};
        pthread_create(&threads[k], NULL, run_share, &shares[k]);
    }
    for (int64_t k = 0; k < count; ++k) pthread_join(threads[k], NULL);
}

int main(void) {
    int calls = 0, stop = 1;
    uint64_t state = 0;
    model_context own = {0};
    const model_context *context = NULL;
    const size_t bytes = model_workspace_bytes(SIZES);
    char *workspace = fenced(bytes == SIZE_MAX ? 0 : bytes);
    (void)stop, (void)own;
    STATEMENTS
    fprintf(stderr, "%d %llu %s", calls, (unsigned long long)state, model_error(code));
    return code == 0 ? 0 : 100;
}
"""


def passed_to_c(arguments):
    return [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor | float)]


def as_python_gives_them(header, results):
    """Cuts the padding off, and takes the last part of a value whose type varies."""
    values = {}
    for name, result in zip(re.findall(r"\*out_\w+,? +/\* (.*): ", header), results, strict=True):
        if size := re.fullmatch(r"(.*)\.shape\[(\d)\]", name):
            values[size[1]] = values[size[1]].narrow(int(size[2]), 0, result.item())
        else:
            values[name.partition(", part")[0]] = result
    return list(values.values())


class RunError(Exception):
    """The program has returned an error code."""


class Exported:
    def __init__(self, context, folder, target=None):
        context.export_c(folder, target=target)
        self.folder, self.target = folder, target
        self.header = (folder / "model.h").read_text()
        self.notes = None  # of the last run: how often it asked for threads, and its random state

    def types_of(self, role, sizes):
        """The dtype and shape that the header gives each tensor of a role, at these sizes."""
        for dtype, shape in re.findall(rf"\*{role}_\w+,? +/\* .*: (\w+)\[(.*)\] \*/", self.header):
            for name, size in sizes.items():
                shape = re.sub(rf"\b{re.escape(name)}(?!\w)", str(size), shape)
            # A size can be negative only in a call that is refused.
            yield getattr(torch, dtype), [max(size, 0) for size in eval(f"[{shape}]")]

    def __call__(self, *arguments, sizes=(), setup="", sanitize=False, launcher=(), flags=()):
        """Returns the results. Tensors that the header marks as written change in place."""
        sizes, statements, passed, data = dict(sizes), [setup], [], b""
        roles = re.findall(r"\b(in|inout)_\w+,? +/\*", self.header)
        outputs = []
        for k, (role, value) in enumerate(zip(roles, arguments, strict=True)):
            passed.append(value.hex() if isinstance(value, float) else f"a{k}")
            if not isinstance(value, float):
                dense = value.detach().flatten().clone(memory_format=torch.contiguous_format)
                data += dense.view(torch.uint8).numpy().tobytes()
                statements.append(f"void *a{k} = input({value.nbytes});")
                outputs += [(f"a{k}", value.dtype, value.shape, value)] * (role == "inout")
        for k, (dtype, shape) in enumerate(self.types_of("out", sizes)):
            statements.append(f"void *r{k} = fenced({math.prod(shape) * dtype.itemsize});")
            passed.append(f"r{k}")
            outputs.append((f"r{k}", dtype, shape, None))
        statements.append(
            f"const int code = model_run({', '.join(['context, workspace', *map(str, sizes.values()), *passed])});"
        )
        statements += [f"fwrite({x}, {dtype.itemsize}, {math.prod(shape)}, stdout);" for x, dtype, shape, _ in outputs]
        source = _DRIVER.replace("SIZES", ", ".join(map(str, sizes.values()))).replace(
            "STATEMENTS", "\n".join(statements)
        )
        written = self._run(source, data, [*flags, *["-fsanitize=address"] * sanitize], launcher)

        results = []
        for _, dtype, shape, target in outputs:
            count = math.prod(shape) * dtype.itemsize
            value = torch.frombuffer(bytearray(written[:count]), dtype=dtype) if count else torch.empty(0, dtype=dtype)
            written = written[count:]
            results.append(value.view(shape)) if target is None else target.copy_(value.view(shape))
        return results

    def _run(self, source, data, flags, launcher):
        is_foreign = self.target == "aarch64" and IS_X86
        (self.folder / "main.c").write_text(source)
        flags = [*STRICT, *flags, "-Wl,--fatal-warnings"]
        command = [_CROSS_COMPILER if is_foreign else "cc", *flags, "main.c", "model.o", "-lm", "-o", "main"]
        subprocess.run(command, cwd=self.folder, check=True)
        launcher = ["qemu-aarch64", "-L", _ARM_LIBRARIES] if is_foreign else launcher
        done = subprocess.run(
            [*(shutil.which(x) or x for x in launcher), self.folder / "main"],
            input=data,
            capture_output=True,
            timeout=200,
            env={"ASAN_OPTIONS": "detect_leaks=0"},
        )
        assert done.returncode in (0, 100), (done.returncode, done.stderr.decode())
        calls, state, message = re.search(r"^(\d+) (\d+) (.*)", done.stderr.decode(), re.M | re.S).groups()
        if done.returncode:
            raise RunError(message)
        self.notes = int(calls), int(state)
        return done.stdout
