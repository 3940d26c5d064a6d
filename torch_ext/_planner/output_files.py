"""Writes files so that none is ever seen half written."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch_ext._planner.errors import FileAccessError


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileAccessError(f"{path} cannot be written: {error.strerror}.") from error


def _is_stream(path: Path) -> bool:
    """Returns whether it is a pipe or a device, such as /dev/stdout, which must be written to and not replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _draft_of(path: Path) -> Path:
    return Path(os.path.realpath(path)).with_name(f".torch-ext-{secrets.token_hex(8)}.tmp")


def check_writable(path: Path) -> None:
    """Finds a bad path before a long search, not after it."""
    with _blaming(path):
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not _is_stream(path):
            draft = _draft_of(path)
            draft.touch(exist_ok=False)
            draft.unlink()


def write_all(texts: Mapping[Path, str]) -> None:
    """Writes the files, replacing none until all have been written in full beside their places."""
    drafts = {path: _draft_of(path) for path in texts if not _is_stream(path)}
    try:
        for path, draft in drafts.items():
            with _blaming(path), draft.open("xb") as file:
                file.write(texts[path].encode())
                file.flush()
                os.fsync(file.fileno())
                if path.exists():
                    shutil.copymode(path, draft)
        for path, text in texts.items():
            with _blaming(path):
                if path in drafts:
                    drafts[path].replace(os.path.realpath(path))
                else:
                    path.write_bytes(text.encode())
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
