"""The CSV and progress output that `track` and `film` share."""

import contextlib
import csv
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click
from tqdm import tqdm

from firmware_app.camera.files import Frame, VideoReader
from firmware_app.files import replace_atomically
from firmware_app.framing.results import TrackingResult

_COLUMNS = "frame,time_s,state,x,y,w,h,peak,apce,confidence,detector"
tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a signal would leak


@contextlib.contextmanager
def open_csv_writer(
    path: Path | None, *extra_columns: str
) -> Iterator[Callable[[list[object]], object]]:
    """Write the header, and yield a function that writes a row. It does nothing with no `path`."""
    if path is None:
        yield lambda _row: None
        return
    with replace_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*_COLUMNS.split(","), *extra_columns, "trigger"])
        yield writer.writerow


def format_row(index: int, time_s: float, result: TrackingResult) -> list[object]:
    """The last cell is the trigger. Insert any extra columns' cells before it."""
    box_cells = [f"{value:.2f}" for value in result.box] if result.box else [""] * 4
    scores = f"{result.peak:.4f}", f"{result.apce:.2f}", f"{result.confidence:.3f}"
    cells = index, f"{time_s:.4f}", result.state, *box_cells, *scores, int(bool(result.request))
    return [*cells, result.request.trigger if result.request else ""]


def iter_with_progress(video: VideoReader, description: str | None = None) -> Iterable[Frame]:
    """Iterate over `video`, with a progress bar if standard error is a terminal."""
    return tqdm(video, description, video.frame_count or None, False, unit="frame", disable=None)


def warn_if_damaged(video: VideoReader) -> None:
    if video.is_damaged:
        click.echo(f"{video.path} lacks some frames, so it may be cut short or damaged.", err=True)
