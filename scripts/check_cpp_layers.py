"""Checks that each folder of csrc includes only the folders on earlier lines of LAYERS."""

import re
import sys
from pathlib import Path

LAYERS = [
    ["support"],
    ["packing", "ir"],
    ["layout", "device"],
    ["runtime", "transforms"],
    ["loop", "stablehlo"],
    ["storage", "codegen"],
    ["lower", "nest"],
    ["bindings"],
]
LEVELS = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}


def faults_of(path: Path) -> list[str]:
    own = path.parent.name
    if own not in LEVELS:
        return [f"{path}: the folder {own} is in no layer"]
    included = re.findall(r'#include "(\w+)/', path.read_text())
    return [f"{path}: {own} may not include {x}" for x in included if x != own and LEVELS[x] >= LEVELS[own]]


if __name__ == "__main__":
    sources = sorted((Path(__file__).parent.parent / "csrc").glob("*/*"))
    sys.exit("\n".join(fault for path in sources for fault in faults_of(path)) or None)
