"""From LLVM IR to machine code in this process."""

import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from torch_ext import _C
from torch_ext._backend.cpu_quota import cpu_quota
from torch_ext._base.errors import ArgumentError
from torch_ext._base.locks import lock_that_delays_fork
from torch_ext._base.versions import require_version

_LEVELS = ("x86-64", "x86-64-v2", "x86-64-v3")
# A linker keeps some 9 KB for each library that it ever made, until it is freed itself.
_LINKS_PER_LINKER = 64
# Taken as the module loads: by the first compile, an upgrade may have replaced the file.
_SOURCE_DIGEST = hashlib.sha256(Path(__file__).read_bytes()).digest()

_lock = lock_that_delays_fork()


class Jit:
    def __init__(self, cpu: str | None = None) -> None:
        """Sets LLVM up for a CPU.

        `cpu` holds the code to one of the x86-64 levels, such as "x86-64-v3", instead of this machine's.
        """
        # Loading LLVM takes a while, and only compiling needs it.
        import llvmlite

        require_version("llvmlite", llvmlite.__version__)
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features() if cpu is None else {}
        has_avx512 = all(features.get(name) for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl"))
        has_avx2 = bool(features.get("avx2")) or cpu == "x86-64-v3"
        is_arm = bool(features.get("neon"))
        self.target = _C.Target(
            vector_bytes=64 if has_avx512 else 32 if has_avx2 else 16,
            vector_registers=32 if has_avx512 or is_arm else 16,
            has_fma=bool(features.get("fma")) or is_arm or cpu == "x86-64-v3",
            has_avx512=has_avx512,
        )
        self._description = (
            llvm.llvm_version_info,
            llvm.get_process_triple(),
            cpu or llvm.get_host_cpu_name(),
            dict(features),
        )
        self._new_machine = functools.partial(
            llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine,
            cpu=cpu or llvm.get_host_cpu_name(),
            features=",".join(("+" if present else "-") + name for name, present in features.items()),
            opt=2,
            reloc="pic",
            codemodel="small",
        )
        self._llvm = llvm
        self._machine = self._new_machine()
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
        return hashlib.sha256(
            repr((self._description, torch.__version__, _SOURCE_DIGEST, _C.BUILD_ID)).encode()
        ).digest()

    def compile(self, llvm_ir: str) -> bytes:
        """Compiles the module to an object file."""
        llvm = self._llvm
        # A context keeps every constant and type that it has seen.
        with _lock, llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
            module.triple = self._machine.triple
            module.data_layout = str(self._machine.target_data)
            module.verify()
            self._passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options()))
            module.verify()  # a pass that broke the module would otherwise end the process
            return bytes(self._machine.emit_object(module))

    def link(self, object_file: bytes, names: Sequence[str] = ("run",)) -> Any:
        """Returns a library that has the address of each name. Its code is freed with it."""
        with _lock:
            if self._links % _LINKS_PER_LINKER == 0:
                self._linker = self._llvm.create_lljit_compiler(self._new_machine(), use_jit_link=True)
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
    cpu = os.environ.get("TORCH_EXT_CPU") or None
    if cpu not in (None, *_LEVELS):
        raise ArgumentError.at(
            f"TORCH_EXT_CPU cannot be {cpu!r}", f"Choose one of {', '.join(_LEVELS)}, or leave it empty."
        )
    with _lock:
        return Jit(cpu)
