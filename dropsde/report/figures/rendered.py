"""Points in motion, packed for the player in the report."""

import base64
import re
from typing import Any, NamedTuple

import numpy as np

# Coordinates are stored as whole numbers, so that a frame's half-side is this many.
_UNIT = 4000


class Scene(NamedTuple):
    """One panel. Its coordinates run from -1 to 1."""

    row: int
    column: int
    titles: tuple[str, ...]
    times: np.ndarray
    points: np.ndarray  # (frame, point, 2)
    rays: np.ndarray  # (1 + ray, 2): their origin, and then their tips
    is_baseline: bool


class Motion(NamedTuple):
    time_label: str
    scenes: list[Scene]

    def packed(self) -> dict[str, Any]:
        """Return it in the form that player.js reads."""
        scenes = [
            each._asdict()
            | {
                "titles": ", ".join(_without_tex(title) for title in each.titles if title),
                "times": each.times.tolist(),
                "count": each.points.shape[1],
                "points": _as_text(each.points),
                "rays": each.rays.round(3).tolist(),
            }
            for each in self.scenes
        ]
        return {"label": self.time_label, "unit": _UNIT, "scenes": scenes}


def _without_tex(title: str) -> str:
    """Turn a figure's title into plain text. A dollar sign that a user typed is escaped there."""
    return re.sub(r"(?<!\\)\$\\?(\w+)\$", r"\1", title).replace(r"\$", "$")


def _as_text(points: np.ndarray) -> str:
    whole = np.nan_to_num(points * _UNIT).round().clip(-32767, 32767).astype("<i2")
    return base64.b64encode(whole.tobytes()).decode()
