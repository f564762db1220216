"""Choosing the device, and making its libraries findable."""

import ctypes
import importlib.util
import logging
from pathlib import Path
from typing import Literal

from octavo import _core

_log = logging.getLogger("octavo")

_USE_CPU = 'to run on the CPU, set device to "cpu"'


def choose_device(requested: str) -> Literal["cpu", "cuda"]:
    """A GPU that is present but unusable is an error, unless the CPU was asked for."""
    if requested == "cpu":
        return "cpu"
    try:
        count = _core.cuda_device_count()
    except RuntimeError as error:
        raise RuntimeError(f"{error}; {_USE_CPU}") from None
    if count > 0:
        for major in (12, 13):  # The extras `cuda12` and `cuda`.
            preload(f"libcublasLt.so.{major}")
        return "cuda"
    if requested == "auto":
        return "cpu"
    if _core.built_with_cuda():
        raise RuntimeError(f"device is cuda, but no GPU is visible; {_USE_CPU}")
    raise RuntimeError(
        f"device is cuda, but this build has no CUDA; reinstall with nvcc on PATH or, {_USE_CPU}"
    )


def preload(name: str) -> None:
    """The engine opens libraries by name. That finds an extra's only if it is loaded."""
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for library in Path(folder).glob(f"*/lib/{name}"):
            try:
                ctypes.CDLL(str(library))
            except OSError as error:
                _log.warning("passing over a %s that does not load: %s", name, error)
            else:
                return
