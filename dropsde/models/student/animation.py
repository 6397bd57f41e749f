"""The grid of trajectories in motion: as a GIF, and for the report's player."""

import io

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from dropsde.models.student.panels import MAX_COLUMNS, MAX_ROWS, Grid, has_trajectories, rim_of
from dropsde.models.student.trajectories import draw_grid
from dropsde.report.pages import Page
from dropsde.report.player import Motion, Scene
from dropsde.results.thinning import spread_over

MAX_FRAMES = 80
_DPI = 90
_FRAME_MILLISECONDS, _HOLD_MILLISECONDS = 80, 1500


def motion(page: Page) -> Motion | None:
    """Return the page's units at some of their snapshots, or None if the page has no student."""
    if not has_trajectories(page):
        return None
    grid, scenes = Grid.of(page.thinned(MAX_ROWS, MAX_COLUMNS)), []
    for (row, column), panel in grid.panels.items():
        middle, reach = grid.frames[row, column]
        shown = spread_over(range(len(panel.paths)), MAX_FRAMES)
        rays = np.vstack([np.zeros(2), rim_of(panel.teacher, middle, reach)])
        points, rays = ((each - middle) / reach for each in (panel.paths[shown], rays))
        titles = grid.rows[row], grid.columns[column]
        scenes.append(
            Scene(row, column, titles, panel.times[shown], points, rays, panel.is_baseline)
        )
    return Motion(page.time_label, scenes)


def animation(page: Page) -> bytes | None:
    """Return the page's GIF, or None if the page has no student.

    Frames follow the snapshots, so log spacing gives the early motion its share.
    """
    if not has_trajectories(page):
        return None
    figure, drawn = draw_grid(page)
    figure.set_dpi(_DPI)
    canvas = FigureCanvasAgg(figure)
    for each in drawn:
        each.trails.set_animated(True)
        each.dots.set_animated(True)
    # The final spread is not yet true, so its place serves as each panel's own clock.
    clocks = [axes.texts[0] for axes in figure.axes]
    for clock in clocks:
        clock.set_animated(True)
    for label in figure.legends[0].texts:
        label.set_text(label.get_text().removeprefix("final "))
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)

    longest = max((each.panel.times for each in drawn), key=len)
    frames = []
    for share in np.linspace(0, 1, min(MAX_FRAMES, max(len(longest), 2))):
        canvas.restore_region(background)
        for each, clock in zip(drawn, clocks, strict=True):
            if len(paths := each.panel.paths):
                so_far = paths[: round(share * (len(paths) - 1)) + 1]
                if len(paths) > 1:  # A path that diverged keeps its note.
                    clock.set_text(f"{page.time_label} {each.panel.times[len(so_far) - 1]:.5g}")
                each.trails.set_segments(list(so_far.swapaxes(0, 1)))
                each.dots.set_offsets(so_far[-1])
                figure.draw_artist(each.trails)
                figure.draw_artist(each.dots)
            figure.draw_artist(clock)
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"))

    # By coverage, not frequency, or the teacher's few red pixels would lose their colour.
    palette = frames[-1].quantize(128, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [_FRAME_MILLISECONDS] * len(rest) + [_HOLD_MILLISECONDS]
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return gif.getvalue()
