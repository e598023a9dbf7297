"""Font selection for user-provided text, such as class names and file names."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ImageFont


class RenderableText(NamedTuple):
    """A line of text, and a font file that has a glyph for each of its characters."""

    text: str
    font_path: str

    def load_font(self, font_size: int) -> ImageFont.FreeTypeFont:
        """Load the font for Pillow, at ``font_size`` pixels."""
        return ImageFont.truetype(self.font_path, font_size)


def select_font(text: str) -> RenderableText:
    """Select a font that covers ``text``, whose whitespace is collapsed to single spaces.

    If no installed font covers it, the characters that the default font lacks are escaped.
    """
    default_path = _find_default_font()
    text = " ".join(text.split())
    if text.isascii():
        return RenderableText(text, default_path)
    for path in (default_path, *_list_system_fonts()):
        if _read_code_points(path).issuperset(map(ord, text)):
            return RenderableText(text, path)
    code_points = _read_code_points(default_path)
    characters = [char if ord(char) in code_points else ascii(char)[1:-1] for char in text]
    return RenderableText("".join(characters), default_path)


def _find_default_font() -> str:
    """Return the path of Matplotlib's DejaVu Sans, without the slow import of Matplotlib."""
    matplotlib_spec: Any = find_spec("matplotlib")
    return str(Path(matplotlib_spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@cache
def _list_system_fonts() -> list[str]:
    """List the installed font files, regular styles first."""
    from matplotlib.font_manager import findSystemFonts

    return sorted(findSystemFonts(), key=lambda path: ("Regular" not in path, path))


@cache
def _read_code_points(font_path: str) -> frozenset[int]:
    """Return the code points that a font covers, or none if it is unreadable or not scalable."""
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(font_path)
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())
