"""Refuses a version of torch or llvmlite that is too old, before it fails in some obscure way."""

import re

_OLDEST = {"torch": (2, 11), "llvmlite": (0, 50)}


def require_version(package: str, version: str) -> None:
    oldest = _OLDEST[package]
    # A build from source may have no version to speak of.
    found = re.match(r"(\d+)\.(\d+)", version)
    if found and (int(found[1]), int(found[2])) < oldest:
        needed = "{}.{}".format(*oldest)
        raise ImportError(
            f"torch_ext needs {package} {needed} or later, but {version} is installed.\n"
            f'Upgrade it: pip install "{package}>={needed}"'
        )
