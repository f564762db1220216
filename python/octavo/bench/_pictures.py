"""What every chart needs before anything is measured for it."""

from pathlib import Path


def check_can_draw(path: Path) -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise RuntimeError("a plot needs matplotlib; pip install 'octavo[plot]'") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"a plot's name must end in .png, .svg or .pdf, unlike {path}")
