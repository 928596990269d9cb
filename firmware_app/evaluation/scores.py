"""The OTB metrics (Wu, Lim and Yang, 2015), and the reliability of a tracker's own status."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from firmware_app.geometry import Floats

IOU_THRESHOLDS = np.linspace(0, 1, 21)
DISTANCE_THRESHOLDS_PX = np.arange(51)
HELD_IOU = 0.3
OFF_TARGET_IOU = 0.1


def compute_intersection_areas(boxes: Floats, others: Floats) -> Floats:
    """Intersection areas of two broadcastable arrays of x, y, w, h."""
    corners = np.minimum(boxes[..., :2] + boxes[..., 2:], others[..., :2] + others[..., 2:])
    areas: Floats = (corners - np.maximum(boxes[..., :2], others[..., :2])).clip(0).prod(axis=-1)
    return areas


def compute_ious(boxes: Floats, ground_truth: Floats) -> Floats:
    """Intersection over union, row by row; 0 where either box is missing."""
    intersection = compute_intersection_areas(boxes, ground_truth)
    union = boxes[:, 2:].prod(axis=1) + ground_truth[:, 2:].prod(axis=1) - intersection
    ious: Floats = intersection / union
    return np.nan_to_num(ious).clip(0, 1)


class Score(NamedTuple):
    """The metrics of one run, or a mean. "Flagged" frames are those reported as not tracking."""

    success_curve: Floats
    precision_curve: Floats
    held_fraction: float  # of frames with the subject: reported as tracking, with IoU > HELD_IOU
    wrong_fraction: float  # of all frames: reported as tracking, with IoU < OFF_TARGET_IOU
    frame_count: int = 0
    cpu_s: float = 0.0
    detector_runs: int = 0
    off_target: int = 0
    off_target_flagged: int = 0
    on_target: int = 0
    on_target_flagged: int = 0

    @classmethod
    def from_boxes(
        cls, boxes: Floats, ground_truth: Floats, is_tracking: Floats | None = None
    ) -> "Score":
        """Score `boxes` against `ground_truth`, row by row.

        `is_tracking` is the tracker's status in each frame. Frames without the target count only
        towards the status metrics.
        """
        iou = compute_ious(boxes, ground_truth)
        is_present = ~np.isnan(ground_truth[:, 0])
        offsets = boxes - ground_truth
        distance_px = np.hypot(*(offsets[:, :2] + offsets[:, 2:] / 2).T)
        reported = np.isfinite(boxes[:, 0]) if is_tracking is None else is_tracking
        score = cls(
            (iou[is_present, None] > IOU_THRESHOLDS).mean(axis=0),
            (distance_px[is_present, None] <= DISTANCE_THRESHOLDS_PX).mean(axis=0),
            float((reported & (iou > HELD_IOU))[is_present].mean()),
            float((reported & (iou < OFF_TARGET_IOU)).mean()),
            len(boxes),
        )
        if is_tracking is None:
            return score
        is_off = iou < OFF_TARGET_IOU
        is_on = iou > 0.5
        return score._replace(
            off_target=int(is_off.sum()),
            off_target_flagged=int((is_off & ~is_tracking).sum()),
            on_target=int(is_on.sum()),
            on_target_flagged=int((is_on & ~is_tracking).sum()),
        )

    @classmethod
    def from_scores(cls, scores: Sequence["Score"]) -> "Score":
        """Average the curves and fractions, so that all runs weigh the same, and sum the counts."""
        success, precision, held, wrong, *counts = zip(*scores, strict=True)
        curves = np.mean(success, axis=0), np.mean(precision, axis=0)
        return cls(*curves, fmean(held), fmean(wrong), *map(sum, counts))

    @property
    def auc(self) -> float:
        """The area under the success curve."""
        return float(self.success_curve.mean())

    @property
    def precision(self) -> float:
        """The fraction of frames with a centre error of at most 20 px."""
        return float(self.precision_curve[20])

    @property
    def success(self) -> float:
        """The fraction of frames with an IoU above 0.5."""
        return float(self.success_curve[10])

    @property
    def cpu_ms(self) -> float:
        return 1e3 * self.cpu_s / self.frame_count
