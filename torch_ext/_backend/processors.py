"""The processors that code is made for."""

import functools
import platform
from typing import Any, NamedTuple

from torch_ext import _C
from torch_ext._base.versions import require_version

_X86_LEVELS = {
    "x86-64": set(),
    "x86-64-v2": {"cx16", "popcnt", "sahf", "sse3", "ssse3", "sse4.1", "sse4.2"},
    "x86-64-v3": {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"},
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
}
X86_LEVELS = tuple(_X86_LEVELS)
AARCH64 = "aarch64"


@functools.cache
def llvm() -> Any:
    # Loading LLVM takes a while, and only compiling needs it.
    import llvmlite

    require_version("llvmlite", llvmlite.__version__)
    import llvmlite.binding

    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    return llvmlite.binding


class Processor(NamedTuple):
    triple: str
    cpu: str  # LLVM's name
    features: frozenset[str] = frozenset()  # that it has
    missing: frozenset[str] = frozenset()  # although its name implies them, as in some virtual machines

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def level(self) -> str:
        """Returns the most capable of the portable targets that it can run."""
        if self.is_arm:
            return AARCH64
        return [level for level in X86_LEVELS if _features_of(level) <= self.features][-1]

    @property
    def target(self) -> _C.Target:
        if self.is_arm:  # every one has NEON, with its fused multiply-add
            return _C.Target(vector_bytes=16, vector_registers=32, has_fma=True, has_avx512=False, saturates=True)
        has_avx512 = self.level == "x86-64-v4"
        return _C.Target(
            vector_bytes=64 if has_avx512 else 32 if "avx2" in self.features else 16,
            vector_registers=32 if has_avx512 else 16,
            has_fma="fma" in self.features,
            has_avx512=has_avx512,
        )

    def new_machine(self) -> Any:
        features = [*(f"+{name}" for name in sorted(self.features)), *(f"-{name}" for name in sorted(self.missing))]
        target = llvm().Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small")


def _features_of(level: str) -> frozenset[str]:
    return frozenset().union(*(_X86_LEVELS[lower] for lower in X86_LEVELS[: X86_LEVELS.index(level) + 1]))


def this_processor() -> Processor:
    try:
        features = dict(llvm().get_host_cpu_features())
    except RuntimeError:  # on Apple silicon, where the CPU's name implies them
        features = {}
    present = frozenset(name for name, is_present in features.items() if is_present)
    return Processor(llvm().get_process_triple(), llvm().get_host_cpu_name(), present, frozenset(features) - present)


def portable_processor(level: str) -> Processor:
    """Returns the least processor of a level. It has this machine's system, or Linux if the architecture differs."""
    is_arm = level == AARCH64
    is_own = is_arm == (platform.machine() in ("aarch64", "arm64"))
    triple = llvm().get_process_triple() if is_own else f"{'aarch64' if is_arm else 'x86_64'}-unknown-linux-gnu"
    return (
        Processor(triple, "generic", frozenset(["neon"])) if is_arm else Processor(triple, level, _features_of(level))
    )
