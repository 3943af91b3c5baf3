"""Saves a figure, choosing fonts so that names in any alphabet can be read."""

import warnings
from contextlib import suppress

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from cbm_core.storage.files import Location, atomic_write

USUAL_FONT = "DejaVu Sans"


def save_figure(figure: Figure, path: Location) -> None:
    """Write `figure` to `path` as a PNG, with installed fonts that can draw its text. Warns if none can."""
    texts = figure.findobj(Text)
    letters = {letter for text in texts for letter in text.get_text() if letter.isprintable() and not letter.isascii()}
    fonts, lacking = _fonts_for(letters)
    if fonts:
        for text in texts:
            text.set_fontfamily([USUAL_FONT, *fonts])
    if lacking:
        warnings.warn(
            f"No font here can draw {lacking[:12]}, so {path.name} has boxes in their place. Install one, such as Noto "
            "Sans CJK, and delete matplotlib's font cache. The tables have the names in full.",
            stacklevel=1,
        )
    with atomic_write(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(scratch, format="png", dpi=130)


def _fonts_for(letters: set[str]) -> tuple[list[str], str]:
    """Return the names of installed fonts that draw these `letters`, and the letters that no font draws."""
    names = []
    fonts = font_manager.fontManager.ttflist
    for font in sorted(fonts, key=lambda font: (font.name != USUAL_FONT, "Sans" not in font.name, font.name)):
        # The font "Last Resort" claims every letter, and draws boxes.
        if letters and font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name:
            with suppress(OSError, RuntimeError):  # the font was removed, or holds only pictures
                known = font_manager.get_font(font.fname).get_charmap()
                if drawn := {letter for letter in letters if ord(letter) in known}:
                    names.append(font.name)
                    letters = letters - drawn
    return names, "".join(sorted(letters))
