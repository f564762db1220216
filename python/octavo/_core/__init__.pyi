from octavo._core import (
    attention as attention,
    bench as bench,
    engine as engine,
    grammar as grammar,
    model as model,
    spec as spec
)


def version() -> str: ...

def built_with_cuda() -> bool: ...

def cuda_device_count() -> int: ...
