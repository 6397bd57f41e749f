"""Finished figures as plain data, which pass between processes and need no matplotlib."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from dropsde.results.verdicts import Mark, Verdict

# The player gets coordinates as 16-bit integers, of which this many make half a panel's side.
_UNIT = 4000
_MAX_LETTERS_IN_A_WARNING = 10


class RenderedFigure(NamedTuple):
    """A figure that is ready for a page."""

    # The contents of its files, by the ending of their names.
    files: dict[str, bytes]
    caption: str
    # The letters that no font could draw, which show as boxes.
    missing: str = ""
    # For a figure that the report can play: what `Motion.packed` returned.
    motion: dict[str, object] | None = None


class Scene(NamedTuple):
    """One panel of a figure in motion. Its coordinates run from -1 to 1."""

    row: int
    column: int
    titles: tuple[str, ...]
    times: np.ndarray  # (frame,)
    points: np.ndarray  # (frame, point, 2)
    rays: np.ndarray  # (1 + ray, 2): their origin, and then their tips
    is_baseline: bool


class Motion(NamedTuple):
    """Points that move over time, in a grid of panels, for the player in the report."""

    time_label: str
    scenes: list[Scene]

    def packed(self) -> dict[str, object]:
        """Return it in the form that player.js reads."""
        scenes = [
            scene._asdict()
            | {
                "titles": ", ".join(_without_tex(title) for title in scene.titles if title),
                "times": scene.times.tolist(),
                "count": scene.points.shape[1],
                "points": _as_base64(scene.points),
                "rays": scene.rays.round(3).tolist(),
            }
            for scene in self.scenes
        ]
        return {"label": self.time_label, "unit": _UNIT, "scenes": scenes}


def files_by_name(figures: Mapping[str, RenderedFigure]) -> dict[str, bytes]:
    """Return the files of several figures, by names such as "headline.png"."""
    return {
        name + ending: content
        for name, figure in figures.items()
        for ending, content in figure.files.items()
    }


def on_missing_letters(missing: Iterable[str]) -> list[Verdict]:
    """Return a warning if any figure lacks a font. `missing` has each figure's missing letters."""
    if not (letters := "".join(dict.fromkeys("".join(missing)))):
        return []
    text = (
        f"No font that matplotlib knows can draw the letters {letters[:_MAX_LETTERS_IN_A_WARNING]} "
        "there, so they show as boxes. Install one and clear matplotlib's cache, or choose other "
        "names."
    )
    return [Verdict(Mark.WARNING, "Figures", text)]


def _without_tex(title: str) -> str:
    """Turn a figure's title into plain text. A dollar sign that a user typed is escaped there."""
    return re.sub(r"(?<!\\)\$\\?(\w+)\$", r"\1", title).replace(r"\$", "$")


def _as_base64(points: np.ndarray) -> str:
    whole = np.nan_to_num(points * _UNIT).round().clip(-32767, 32767).astype("<i2")
    return base64.b64encode(whole.tobytes()).decode()
