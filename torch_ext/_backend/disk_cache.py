"""Machine code on disk, for the next process. Whatever goes wrong here costs only a recompile.

An entry is a SHA-256 of its key and its contents, then the contents. It holds code that will run, so only what this
user alone can have written is read.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

# Each of 16 folders is bounded by itself, so that a write looks at few files.
MAX_FOLDER_BYTES = 16 << 20
MAX_FOLDER_ENTRIES = 256
_DIGEST_BYTES = 32


def _root() -> Path | None:
    chosen = os.environ.get("TORCH_EXT_CACHE_DIR")
    if chosen is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return Path(home, "torch_ext") if os.path.isabs(home) else None
    return Path(chosen) if chosen else None


def is_enabled() -> bool:
    return _root() is not None


def _folder_for(key: bytes) -> Path:
    return (_root() or Path()) / f"programs-{os.geteuid()}-{key.hex()[0]}"


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: bytes, contents: bytes) -> bytes:
    return hashlib.sha256(key + contents).digest()


def read(key: bytes) -> bytes | None:
    path = _folder_for(key) / key.hex()
    try:
        # Neither a link to follow nor a pipe to wait on.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= MAX_FOLDER_BYTES):
                return None
            entry = file.read()
    except OSError:
        return None
    if entry[:_DIGEST_BYTES] != _checksum(key, entry[_DIGEST_BYTES:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used leave first
    return entry[_DIGEST_BYTES:]


def _make_room(folder: Path, size: int) -> None:
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may have removed it
            status = entry.stat(follow_symlinks=False)
            entries.append((status.st_mtime_ns, status.st_size, entry.path))
    for count, (_, entry_size, path) in enumerate(sorted(entries, reverse=True), 2):
        size += entry_size
        if size > MAX_FOLDER_BYTES or count > MAX_FOLDER_ENTRIES:
            with contextlib.suppress(OSError):
                os.unlink(path)


def write(key: bytes, contents: bytes) -> None:
    folder, entry = _folder_for(key), _checksum(key, contents) + contents
    with contextlib.suppress(OSError):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if not (stat.S_ISDIR(status.st_mode) and _is_private(status) and len(entry) <= MAX_FOLDER_BYTES):
            return
        _make_room(folder, len(entry))
        descriptor, temporary = tempfile.mkstemp(dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(entry)
            os.replace(temporary, folder / key.hex())
        except OSError:
            os.unlink(temporary)
