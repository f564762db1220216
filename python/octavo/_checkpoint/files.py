"""Where a model's files are: in a folder, on the hub, or in the hub's cache."""

import importlib
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octavo._checkpoint.fields import Fields
from octavo._checkpoint.quantization import WAY_OUT

_log = logging.getLogger("octavo")

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_TIMEOUT_SECONDS = 10
_BUSY = (429, 500, 502, 503, 504)


class ModelFiles:
    """The files of one folder."""

    def __init__(self, name: str, folder: Path, way_out: str) -> None:
        self.name = name
        self._folder = folder
        self._way_out = way_out

    def find(self, filename: str) -> Path | None:
        path = self._folder / filename
        return path if path.is_file() else None

    def require(self, filename: str, way_out: str = "") -> Path:
        path = self.find(filename)
        if path is None:
            alternative = f", or {way_out}" if way_out else ""
            raise FileNotFoundError(f"{self.name} has no {filename}; {self._way_out}{alternative}")
        return path

    def fields(self, filename: str) -> Fields:
        """An optional JSON file."""
        return Fields.read(self.find(filename))


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str | None
    cache: Path | None
    """None is the hub's own."""


class _HubFiles(ModelFiles):
    """One commit of a hub repository. A file is downloaded when it is first asked for."""

    def __init__(self, repository: _Repository, listing: set[str]) -> None:
        name = repository.name
        _refuse_gguf(name, listing)
        self._listing = listing
        # This first download records the revision's commit in the cache, for offline use.
        first = next((file for file in ("config.json", "tokenizer.json") if file in listing), None)
        if first is None:
            raise FileNotFoundError(
                f"{name} has no config.json; use a model in transformers' format"
            )
        snapshot = _download(repository, first).parent
        self._commit = replace(repository, revision=snapshot.name)
        super().__init__(name, snapshot, "use another repository")

    def find(self, filename: str) -> Path | None:
        if filename not in self._listing:
            return None
        return super().find(filename) or _download(self._commit, filename)


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
) -> ModelFiles:
    """The files of a folder or, if there is no such folder, of a hub name."""
    name = os.fspath(model)
    path = Path(name).expanduser()
    if name and path.is_dir():
        if revision is not None:
            raise ValueError(f"revision applies to hub names, but {name} is a folder; leave it out")
        _refuse_gguf(name, (file.name for file in path.iterdir()))
        return ModelFiles(name, path, "copy or download the whole model")
    if path.is_file():
        _refuse_gguf(name, [name])
        raise NotADirectoryError(f"{name} is a file; pass the folder that holds config.json")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError(
            f"there is no folder {name!r}; pass a model's folder, or a hub name such as owner/model"
        )
    cache = None if download_dir is None else Path(download_dir).expanduser()
    return _locate_on_hub(_Repository(name, revision, cache))


def _refuse_gguf(name: str, filenames: Iterable[str]) -> None:
    kinds = {Path(filename).suffix.lower() for filename in filenames}
    if ".gguf" in kinds and ".safetensors" not in kinds:
        raise ValueError(f"{name} is in the GGUF format, which is not supported; {WAY_OUT}")


def _locate_on_hub(repository: _Repository) -> ModelFiles:
    import huggingface_hub as hub

    name, revision = repository.name, repository.revision
    try:
        info = hub.model_info(name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
    except Exception as error:  # The types depend on the hub client's HTTP library.
        for filename in ("config.json", "tokenizer.json"):
            cached = hub.try_to_load_from_cache(name, filename, repository.cache, revision)
            if isinstance(cached, str):
                _log.info("the hub is not available for %s: using the cached copy", name)
                return ModelFiles(
                    f"the cached copy of {name}", Path(cached).parent, "go online to download it"
                )
        return _HubFiles(repository, _list_when_less_busy(name, revision, error))
    return _HubFiles(repository, {file.rfilename for file in info.siblings or ()})


def _list_when_less_busy(name: str, revision: str | None, refusal: Exception) -> set[str]:
    """The library waits for a busy hub when it downloads a file, but not when it lists them."""
    utils: Any = importlib.import_module("huggingface_hub.utils")  # It declares no exports.

    answer = getattr(refusal, "response", None)
    if answer is None or answer.status_code not in _BUSY:
        raise _hub_failure(name, revision, refusal) from None
    try:
        answer = utils.http_backoff(
            "GET",
            str(answer.url),
            headers=utils.build_hf_headers(),
            timeout=_HUB_TIMEOUT_SECONDS,
            retry_on_status_codes=_BUSY,
        )
        utils.hf_raise_for_status(answer)
        return {file["rfilename"] for file in answer.json()["siblings"]}
    except Exception as error:
        raise _hub_failure(name, revision, error) from None


def _download(repository: _Repository, filename: str) -> Path:
    import huggingface_hub as hub

    name, revision, cache = repository.name, repository.revision, repository.cache
    try:
        return Path(hub.hf_hub_download(name, filename, revision=revision, cache_dir=cache))
    except Exception as error:
        raise _hub_failure(name, revision, error) from None


def _hub_failure(name: str, revision: str | None, error: Exception) -> OSError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"{name} is gated; accept its terms on the hub, and set HF_TOKEN to your token"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(
            f"{name} has no revision {revision!r}; name a branch, tag or commit"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return FileNotFoundError(
            f"{name} is neither a folder nor a model on the hub; "
            "check the name, and set HF_TOKEN if it is private"
        )
    cause = " ".join(str(error).split()) or type(error).__name__
    return OSError(
        f"{name} is not a folder and could not be downloaded ({cause}); "
        "check the connection and the disk, or pass a model's folder"
    )
