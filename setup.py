"""Builds torch_ext._C. It needs pybind11 and a C++20 compiler, but not torch."""

import os
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup


def is_stale(object_file: str, _source: str) -> bool:
    """Whether anything that the compiler read for this object file has changed since."""
    built = Path(object_file)
    listing = built.with_suffix(".d")
    if not (built.exists() and listing.exists()):
        return True
    names = listing.read_text().partition(":")[2].replace("\\\n", " ").split()
    inputs = [Path(name) for name in (*names, __file__)]
    return any(not path.exists() or path.stat().st_mtime > built.stat().st_mtime for path in inputs)


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern))


flags = ["-O2", "-g0", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-MMD"]
if os.environ.get("TORCH_EXT_WERROR"):
    flags.append("-Werror")
sanitizers = ["-fsanitize=address,undefined"] if os.environ.get("TORCH_EXT_SANITIZE") else []
if sanitizers:
    flags += [*sanitizers, "-fno-sanitize-recover=all", "-fno-wrapv", "-D_GLIBCXX_ASSERTIONS", "-O1", "-g1"]
    flags.append("-Wno-maybe-uninitialized")  # the instrumentation misleads GCC

ParallelCompile("MAX_JOBS", needs_recompile=is_stale).install()
setup(
    ext_modules=[
        Pybind11Extension(
            "torch_ext._C",
            files("*.cpp"),
            depends=files("*.h"),
            include_dirs=["csrc"],
            libraries=["dl"],
            cxx_std=20,
            extra_compile_args=flags,
            extra_link_args=sanitizers,
        )
    ]
)
