"""Reads ground-truth boxes from text files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from firmware_app.errors import FollowcamError
from firmware_app.files import read_text
from firmware_app.geometry import Floats

MAX_TEXT_MB = 64


class AnnotatedSubject(NamedTuple):
    """One subject's ground truth in a sequence."""

    ground_truth: Floats  # a 0-based box for each frame; NaN where the subject is absent
    start_frames: list[int]  # the frames that a run may start in
    frame_range: range  # the frames that a run may cover

    @classmethod
    def from_boxes(cls, ground_truth: Floats) -> "AnnotatedSubject":
        """A subject whose runs may start in any frame that has a box."""
        start_frames = np.flatnonzero(~np.isnan(ground_truth[:, 0])).tolist()
        return cls(ground_truth, start_frames, range(len(ground_truth)))


def read_numeric_rows(path: Path) -> Iterator[tuple[int, list[float]]]:
    """Yield each line's number and values, after any header. A non-numeric line gives []."""
    if not path.is_file():
        raise FollowcamError(f"{path} is missing. Check the path.")
    text = read_text(path, MAX_TEXT_MB).replace('"', "")
    is_past_header = False
    for line_number, line in enumerate(text.rstrip(",; \t\r\n").splitlines(), 1):
        cells = re.findall(r"[^,;\s]+", line)
        # A blank line after the header could stand for a frame, so it is not skipped.
        is_past_header |= (
            bool(cells) and cells[0][0] != "#" and cells[0].lower() not in ("x", "frame")
        )
        try:
            row = list(map(float, cells))
        except ValueError:
            row = []
        if is_past_header:
            yield line_number, row


def read_boxes(path: Path) -> Floats:
    """Read lines of 1-based x, y, w, h as 0-based boxes. An absent or empty box becomes NaN."""
    rows = []
    for line_number, row in read_numeric_rows(path):
        if len(row) != 4:
            raise FollowcamError(
                f"{path} line {line_number}: expected four numbers, x, y, w and h, with decimal "
                "points. For a frame without the target, write NaN four times."
            )
        rows.append(row)
    boxes: Floats = np.array(rows).reshape(-1, 4) - (1, 1, 0, 0)
    boxes[~(np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > 0).all(axis=1))] = np.nan
    if np.isnan(boxes).all():
        raise FollowcamError(
            f"{path} contains no boxes. Give one line of x, y, w, h for each frame."
        )
    return boxes
