"""What every chart needs before anything is measured for it."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from octavo._files import write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_can_draw(path: Path) -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise RuntimeError("a plot needs matplotlib; pip install 'octavo[plot]'") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"a plot's name must end in .png, .svg or .pdf, unlike {path}")


def save_picture(figure: "Figure", path: Path, dpi: int) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:] or None, dpi=dpi)
    write_whole(path, picture.getvalue())
