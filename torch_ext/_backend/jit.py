"""From LLVM IR to machine code in this process."""

import functools
import itertools
import threading
from pathlib import Path
from typing import Any

import torch

from torch_ext import _C

_lock = threading.Lock()  # llvmlite has one LLVM context
_library_numbers = itertools.count()


class Jit:
    def __init__(self, cpu: str | None = None) -> None:
        """`cpu` holds the code to one of the x86-64 levels, such as "x86-64-v3", instead of this machine's."""
        # Loading LLVM takes a while, and only compiling needs it.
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
        self._linker = llvm.create_lljit_compiler(self._new_machine(), use_jit_link=True)

    def load(self, llvm_ir: str) -> Any:
        """A library whose `["run"]` is the entry's address. Its code is freed with it."""
        llvm = self._llvm
        with _lock, llvm.parse_assembly(llvm_ir) as module:
            module.triple = self._machine.triple
            module.data_layout = str(self._machine.target_data)
            module.verify()
            # The IR arrives vectorised, hoisted and unrolled. It needs only its variables put in registers.
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options()))
            library = llvm.JITLibraryBuilder().add_object_img(self._machine.emit_object(module))
            name = f"program{next(_library_numbers)}"
            return library.add_current_process().export_symbol("run").link(self._linker, name)


@functools.cache
def host_jit() -> Jit:
    _C.connect_aten(str(next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))))
    return Jit()
