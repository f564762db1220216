"""A checkpoint's weights, which can be closed and opened again."""

import functools
from pathlib import Path

from octavo._checkpoint.files import ModelFiles
from octavo._checkpoint.weights import open_weights, weight_files
from octavo._core.model import StoredTensor


class WeightFiles:
    def __init__(self, files: ModelFiles, *, is_dummy: bool) -> None:
        self._files = files
        self._is_dummy = is_dummy
        self._versions: dict[Path, tuple[int, ...] | None] = {}

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """After `close`, they are the same as before, or this raises."""
        if self._is_dummy:
            return {}
        self.check()
        tensors = open_weights(self._files)
        self._versions = self._versions or {p: _version(p) for p in weight_files(self._files)}
        return tensors

    def close(self) -> None:
        vars(self).pop("tensors", None)

    def check(self) -> None:
        for path, version in self._versions.items():
            if _version(path) != version:
                raise RuntimeError(f"{path} has changed or gone since the model was first loaded")


def _version(path: Path) -> tuple[int, ...] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
