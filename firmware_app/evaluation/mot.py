"""Reads MOT Challenge ground truth, and converts each person to a single-target subject."""

from pathlib import Path

import numpy as np

from firmware_app.errors import FollowcamError
from firmware_app.evaluation.ground_truth import AnnotatedSubject, read_numeric_rows
from firmware_app.evaluation.scores import compute_intersection_areas
from firmware_app.geometry import Floats

_MIN_PRESENCE_S = 3.0
_AFTER_EXIT_S = 3.0
# A run starts only where the person is clearly visible.
_MIN_HEIGHT_FRACTION = 0.1
_MIN_IN_FRAME_FRACTION = 0.95
_MAX_OCCLUDED_FRACTION = 0.2


def read_mot_tracks(path: Path, frame_count: int) -> dict[int, Floats]:
    """Map each identity to its 0-based box in every frame, with NaN where it is absent."""
    tracks: dict[int, Floats] = {}
    # An identity whose seventh column is always 0 is ignored: a reflection or a car, for example.
    valid_ids = set[int]()
    for line_number, row in read_numeric_rows(path):
        if len(row) < 6 or not np.isfinite(row[:6]).all() or not 1 <= row[0] <= frame_count:
            raise FollowcamError(
                f"{path} line {line_number}: expected a frame from 1 to {frame_count}, an "
                "identity, and x, y, w and h, with decimal points."
            )
        frame, identity, x, y, w, h, *rest = row
        if rest[:1] != [0]:
            valid_ids.add(int(identity))
        if min(w, h) > 0:
            if int(identity) not in tracks:
                tracks[int(identity)] = np.full((frame_count, 4), np.nan, np.float32)
            tracks[int(identity)][int(frame) - 1] = x - 1, y - 1, w, h
    return {identity: boxes for identity, boxes in tracks.items() if identity in valid_ids}


def _compute_coverage(boxes: Floats, others: Floats) -> Floats:
    """The fraction of each of `boxes` that `others` covers."""
    areas = boxes[..., 2:].prod(axis=-1)
    coverage: Floats = np.nan_to_num(compute_intersection_areas(boxes, others) / areas)
    return coverage


def select_subjects(
    tracks: dict[int, Floats], size_px: tuple[int, int], fps: float
) -> list[AnnotatedSubject]:
    """Select each person who stays for `_MIN_PRESENCE_S` after first being clearly visible."""
    all_tracks = np.array(list(tracks.values()))
    subjects = []
    for track in tracks.values():
        present = np.flatnonzero(~np.isnan(track[:, 0]))
        boxes = track[present]
        others = all_tracks[:, present]
        is_nearer = others[..., 1] + others[..., 3] > boxes[:, 1] + boxes[:, 3]
        is_visible = (
            (boxes[:, 3] >= _MIN_HEIGHT_FRACTION * size_px[1])
            & (_compute_coverage(boxes, np.array([0, 0, *size_px])) >= _MIN_IN_FRAME_FRACTION)
            & ((_compute_coverage(boxes, others) * is_nearer).max(axis=0) < _MAX_OCCLUDED_FRACTION)
        )
        start_frames = present[
            is_visible & (present[-1] - present >= _MIN_PRESENCE_S * fps)
        ].tolist()
        if start_frames:
            end = min(present[-1] + 1 + round(_AFTER_EXIT_S * fps), len(track))
            frame_range = range(present[0], end)
            subjects.append(AnnotatedSubject(track.astype(float), start_frames, frame_range))
    return subjects
