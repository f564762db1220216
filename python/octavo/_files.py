"""Reading and writing users' files, with errors that name them."""

import os
import secrets
import shutil
from pathlib import Path


def read_utf8(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def write_whole(path: Path, content: str | bytes) -> None:
    """If this fails, as on a full disk, whatever was at `path` is still there."""
    data = content.encode() if isinstance(content, str) else content
    try:
        if not path.exists():
            _replace(path.resolve(), data)
        elif not path.is_file():  # Such as /dev/stdout, which has nothing to lose.
            path.write_bytes(data)
        elif _is_replaceable(path.resolve()):
            _replace(path.resolve(), data)
        else:
            _overwrite(path, data)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def _is_replaceable(path: Path) -> bool:
    """Not in a read-only folder, nor where the file alone is mounted into a container."""
    return os.access(path.parent, os.W_OK) and path.stat().st_dev == path.parent.stat().st_dev


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".octavo-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _overwrite(path: Path, data: bytes) -> None:
    with path.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, max(len(data), 1))  # A full disk fails here.
        file.write(data)
        file.truncate()
