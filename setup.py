"""Builds torch_ext._C. It needs pybind11 and a C++20 compiler, but not torch."""

import collections
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-O2", "-g0", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-MMD"]
if os.environ.get("TORCH_EXT_WERROR"):
    FLAGS.append("-Werror")
SANITIZERS = ["-fsanitize=address,undefined"] if os.environ.get("TORCH_EXT_SANITIZE") else []
if SANITIZERS:
    FLAGS += [*SANITIZERS, "-fno-sanitize-recover=all", "-fno-wrapv", "-D_GLIBCXX_ASSERTIONS", "-O1", "-g1"]
    FLAGS.append("-Wno-maybe-uninitialized")  # the instrumentation misleads GCC
# Nearly all of the bindings is pybind11's templates, which take long to optimise and gain little from it.
FOLDER_FLAGS = {"bindings": ["-O1"]}


def is_stale(built: Path) -> bool:
    """Whether anything that the compiler read for this object file has changed since."""
    listing = built.with_suffix(".d")
    if not (built.exists() and listing.exists()):
        return True
    names = listing.read_text().partition(":")[2].replace("\\\n", " ").split()
    inputs = [Path(name) for name in (*names, __file__)]
    return any(not path.exists() or path.stat().st_mtime > built.stat().st_mtime for path in inputs)


class UnityBuild(build_ext):
    """Compiles each folder of csrc as one translation unit, so that headers and templates are processed once."""

    def build_extension(self, ext: Any) -> None:
        compile_files, units = self.compiler.compile, Path(self.build_temp, "units")

        def compile_unit(name: str, text: str, options: dict[str, Any]) -> str:
            unit = units / f"{name}.cpp"
            if not unit.exists() or unit.read_text() != text:
                unit.write_text(text)
            (built,) = self.compiler.object_filenames([str(unit)], strip_dir=False, output_dir=options["output_dir"])
            if is_stale(Path(built)):
                flags = [*options["extra_postargs"], *FOLDER_FLAGS.get(name, [])]
                compile_files([str(unit)], **options | {"extra_postargs": flags})
            return built

        def compile_folders(sources: list[str], **options: Any) -> list[str]:
            # By name, which starts with the bindings, the slowest unit.
            texts: dict[str, str] = collections.defaultdict(str)
            for source in map(Path, sorted(sources)):
                texts[source.parent.name] += f'#include "{source.parent.name}/{source.name}"\n'
            digest = hashlib.sha256(b"".join(Path(path).read_bytes() for path in sorted([*sources, *ext.depends])))
            texts["build_id"] = f'extern const char kBuildId[] = "{digest.hexdigest()}";\n'
            with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or 0) or os.cpu_count()) as pool:
                return list(pool.map(lambda name: compile_unit(name, texts[name], options), texts))

        units.mkdir(parents=True, exist_ok=True)
        self.compiler.compile = compile_folders
        super().build_extension(ext)


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern))


setup(
    cmdclass={"build_ext": UnityBuild},
    ext_modules=[
        Pybind11Extension(
            "torch_ext._C",
            files("*.cpp"),
            depends=files("*.h"),
            include_dirs=["csrc"],
            libraries=["dl"],
            cxx_std=20,
            extra_compile_args=FLAGS,
            extra_link_args=SANITIZERS,
        )
    ],
)
