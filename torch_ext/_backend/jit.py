"""From LLVM IR to machine code in this process."""

import functools
import hashlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_ext import _C
from torch_ext._backend import processors
from torch_ext._backend.cpu_quota import cpu_quota
from torch_ext._backend.processors import Processor
from torch_ext._base.errors import ArgumentError
from torch_ext._base.locks import lock_that_delays_fork

# A linker keeps some 9 KB for each library that it ever made, until it is freed itself.
_LINKS_PER_LINKER = 64
# Taken as the module loads: by the first compile, an upgrade may have replaced the file.
_SOURCE_DIGEST = hashlib.sha256(Path(__file__).read_bytes() + Path(processors.__file__).read_bytes()).digest()

_lock = lock_that_delays_fork()


class Jit:
    def __init__(self, processor: Processor) -> None:
        self._processor, self.target = processor, processor.target
        self._llvm = llvm = processors.llvm()
        self._machine = processor.new_machine()
        self._linker: Any = None
        self._links = 0
        # The IR arrives vectorised, hoisted and unrolled. It needs only its variables put in registers.
        self._passes = llvm.create_new_module_pass_manager()  # llvmlite would never free another
        self._passes.add_sroa_pass()
        self._passes.add_instruction_combine_pass()
        self._passes.add_simplify_cfg_pass()

    @functools.cached_property
    def identity(self) -> bytes:
        """Returns a digest of all that turns a graph into machine code: this build of torch_ext, LLVM and the CPU."""
        triple, cpu, *features = self._processor
        machine = self._llvm.llvm_version_info, triple, cpu, list(map(sorted, features))
        return hashlib.sha256(repr((machine, torch.__version__, _SOURCE_DIGEST, _C.BUILD_ID)).encode()).digest()

    def compile(self, llvm_ir: str, exported: Collection[str] = ()) -> bytes:
        """Compiles the module to an object file. With `exported`, no other function is seen outside it."""
        llvm = self._llvm
        # A context keeps every constant and type that it has seen.
        with _lock, llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
            module.triple = self._machine.triple
            module.data_layout = str(self._machine.target_data)
            for function in module.functions if exported else ():
                if not function.is_declaration and function.name not in exported:
                    function.linkage = "internal"
            module.verify()
            self._passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options()))
            module.verify()  # a pass that broke the module would otherwise end the process
            return bytes(self._machine.emit_object(module))

    def link(self, object_file: bytes, names: Sequence[str] = ("run",)) -> Any:
        """Returns a library that has the address of each name. Its code is freed with it."""
        with _lock:
            if self._links % _LINKS_PER_LINKER == 0:
                self._linker = self._llvm.create_lljit_compiler(self._processor.new_machine(), use_jit_link=True)
            self._links += 1
            builder = self._llvm.JITLibraryBuilder().add_object_img(object_file).add_current_process()
            for name in names:
                builder.export_symbol(name)
            library = builder.link(self._linker, f"program{self._links}")
            library.linker = self._linker
            return library

    def load(self, llvm_ir: str) -> Any:
        return self.link(self.compile(llvm_ir))


@functools.cache
def connect_aten() -> None:
    _C.connect_aten(str(next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))), cpu_quota())


@functools.cache
def host_jit() -> Jit:
    connect_aten()
    with _lock:
        own, level = processors.this_processor(), os.environ.get("TORCH_EXT_CPU")
        levels = (
            [processors.AARCH64] if own.is_arm else processors.X86_LEVELS[: processors.X86_LEVELS.index(own.level) + 1]
        )
        if level and level not in levels:
            raise ArgumentError.at(
                f"TORCH_EXT_CPU cannot be {level!r}", f"Choose one of {', '.join(levels)}, or leave it empty."
            )
        return Jit(processors.portable_processor(level) if level else own)


@functools.cache
def portable_jit(level: str) -> Jit:
    with _lock:
        return Jit(processors.portable_processor(level))
