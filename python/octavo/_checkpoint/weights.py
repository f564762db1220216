"""Safetensors files, checked and opened. Only their headers are read here."""

import json
import math
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, NoReturn

from octavo._checkpoint.files import ModelFiles
from octavo._core.model import File, StoredTensor

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

# Octavo's name and the size in bytes. Other types keep the file's name, and are refused if used.
_DTYPES = {
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("fp8_e4m3", 1),
    "I32": ("int32", 4),
    "U8": ("uint8", 1),
}


def is_wide_float(tensor: StoredTensor) -> bool:
    return tensor.dtype in ("float32", "float16", "bfloat16")


def open_weights(files: ModelFiles) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint, sharded or not, by name."""
    if single := _single_file(files):
        return _open_file(single)

    index = files.fields(_INDEX).nested("weight_map")
    if not index.values:
        index.fail("no tensor is listed; download the file again")
    shards: dict[str, dict[str, StoredTensor]] = {}
    tensors = {}
    for name in index.values:
        shard = index.text(name)
        if shard not in shards:
            if shard.startswith("/") or ".." in PurePosixPath(shard).parts:
                index.reject(name, "a file inside the model's folder")
            shards[shard] = _open_file(files.require(shard))
        if name not in shards[shard]:
            index.fail(f"{name} is not in {shard}; download the model again")
        tensors[name] = shards[shard][name]
    return tensors


def weight_files(files: ModelFiles) -> list[Path]:
    """Of a checkpoint that `open_weights` has accepted."""
    if single := _single_file(files):
        return [single]
    shards = set(files.fields(_INDEX).nested("weight_map").values.values())
    return [files.require(shard) for shard in sorted(shards)]


def _single_file(files: ModelFiles) -> Path | None:
    """None if the weights are in shards."""
    if files.find(_INDEX) and (files.find(_SINGLE) is None or _is_one_of_shards(files)):
        return None
    found = files.find(_SINGLE) or _autogptq_file(files)
    return found or files.require(_SINGLE, "convert its weights to safetensors")


def _is_one_of_shards(files: ModelFiles) -> bool:
    """Some quantisers add a file with the MTP layer beside the single one, and an index of both."""
    shards = set(map(str, files.fields(_INDEX).nested("weight_map").values.values()))
    return shards > {_SINGLE} and all(map(files.find, shards))


def _autogptq_file(files: ModelFiles) -> Path | None:
    """AutoGPTQ names its file after the format, unless its config has another name."""
    scheme = files.fields("quantize_config.json")
    usual = f"gptq_model-{scheme.get('bits')}bit-{scheme.get('group_size')}g"
    names = (PurePosixPath(scheme.text("model_file_base_name", usual)).name, usual)
    return next(filter(None, (files.find(f"{name}.safetensors") for name in names)), None)


def _open_file(path: Path) -> dict[str, StoredTensor]:
    file = File(path)
    size = file.size
    _require_size(path, size, _LENGTH_BYTES)
    prefix = file.read(0, _LENGTH_BYTES)
    if prefix == b"version ":
        raise ValueError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    header_bytes = int.from_bytes(prefix, "little")
    if header_bytes > _MAX_HEADER_BYTES:
        _damaged(path, "it does not begin with a safetensors header")
    _require_size(path, size, _LENGTH_BYTES + header_bytes)
    header = _parse_header(path, file.read(_LENGTH_BYTES, header_bytes))

    start = _LENGTH_BYTES + header_bytes
    entries = {name: _parse_entry(path, name, entry) for name, entry in header.items()}
    end_so_far = 0
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].begin, item[1].end)):
        if entry.begin < end_so_far:
            _damaged(path, f"{name} overlaps another tensor")
        end_so_far = entry.end
        if start + end_so_far > size:
            needed = start + max(each.end for each in entries.values())
            _require_size(path, size, needed, f", since {name} runs past its end")
    return {
        name: StoredTensor(file, start + entry.begin, entry.dtype, entry.shape)
        for name, entry in entries.items()
    }


class _Entry(NamedTuple):
    dtype: str
    shape: list[int]
    begin: int
    end: int


def _parse_header(path: Path, text: bytes) -> dict[str, Any]:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        _damaged(path, "its header is not a JSON object")
    header.pop("__metadata__", None)
    return header


def _parse_entry(path: Path, name: str, entry: object) -> _Entry:
    if not name.isprintable():
        _damaged(path, f"its header has the name {name!a}")
    match entry:
        case {
            "dtype": str(dtype),
            "shape": list(shape),
            "data_offsets": [int(begin), int(end)],
        } if dtype.isidentifier() and begin <= end and _are_sizes([begin, end, *shape]):
            if dtype in _DTYPES:
                dtype, element_bytes = _DTYPES[dtype]
                if math.prod(shape) * element_bytes != end - begin:
                    _damaged(path, f"{name} has {end - begin} bytes for {dtype} {shape}")
            else:  # It must not pass for one of Octavo's names, whose sizes are trusted.
                dtype = dtype.upper()
            return _Entry(dtype, shape, begin, end)
    _damaged(path, f"the header's entry for {name} is malformed")


def _are_sizes(numbers: list[Any]) -> bool:
    """The limit on their count keeps their product quick to work out."""
    return len(numbers) <= 64 and all(type(each) is int and 0 <= each < 2**63 for each in numbers)


def _require_size(path: Path, size: int, needed: int, why: str = "") -> None:
    if size < needed:
        raise ValueError(
            f"{path} is cut off: it has {size:,} bytes and needs {needed:,} or more{why}; "
            + _way_out(path)
        )


def _damaged(path: Path, cause: str) -> NoReturn:
    raise ValueError(f"{path} is damaged: {cause}; {_way_out(path)}")


def _way_out(path: Path) -> str:
    """The hub's cache holds links. Were only the link deleted, it would be made again."""
    return f"delete {path.resolve() if path.is_symlink() else 'it'} and download it again"
