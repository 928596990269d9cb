"""Baseline trackers for comparison, each with `init` and `update`."""

from collections.abc import Callable
from functools import partial

import cv2

from firmware_app.geometry import Box, Image, get_image_bounds
from testing.dataset_paths import SHARED_DIRECTORY


class OpenCvTracker:
    """Adapts an OpenCV tracker. On failure it repeats the last box, as OTB's toolkit does."""

    def __init__(self, create: Callable, min_score: float | None = None) -> None:
        """`update` reports success only while the tracker's own score exceeds `min_score`."""
        self._tracker = create()
        self._min_score = min_score

    def init(self, image: Image, box: Box) -> None:
        self._box = box
        self._tracker.init(
            image, [max(round(value), 1) for value in box.intersection(get_image_bounds(image))]
        )

    def update(self, image: Image, time_s: float | None = None) -> tuple[bool, Box]:
        ok, box = self._tracker.update(image)
        self._box = Box(*box) if ok and min(box[2:]) > 0 else self._box
        is_confident = self._min_score is None or self._tracker.getTrackingScore() > self._min_score
        return ok and is_confident, self._box


def _create_nanotrack():
    options = cv2.TrackerNano_Params()
    options.backbone = str(SHARED_DIRECTORY / "peers/nanotrack_backbone_sim.onnx")
    options.neckhead = str(SHARED_DIRECTORY / "peers/nanotrack_head_sim.onnx")
    return cv2.TrackerNano.create(options)


class _CamShift:
    """CamShift on a hue-saturation histogram."""

    _HISTOGRAM = [0, 1], [0, 180, 0, 256]

    def init(self, image: Image, box: list[int]) -> None:
        x, y, w, h = box
        self._window = box
        target = cv2.cvtColor(image[y : y + h, x : x + w], cv2.COLOR_BGR2HSV)
        counts = cv2.calcHist([target], self._HISTOGRAM[0], None, [16, 8], self._HISTOGRAM[1])
        self._counts = cv2.normalize(counts, None, 0, 255, cv2.NORM_MINMAX)

    def update(self, image: Image) -> tuple[bool, tuple]:
        channels, ranges = self._HISTOGRAM
        likelihood = cv2.calcBackProject(
            [cv2.cvtColor(image, cv2.COLOR_BGR2HSV)], channels, self._counts, ranges, 1
        )
        _, window = cv2.CamShift(
            likelihood, self._window, (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1)
        )
        self._window = window if min(window[2:]) > 0 else self._window
        return True, self._window


# CSRT, TLD and MedianFlow are only in OpenCV's contrib wheel.
PEERS = {
    "NanoTrack": partial(OpenCvTracker, _create_nanotrack, 0.8),
    "CSRT": partial(OpenCvTracker, lambda: cv2.TrackerCSRT.create()),
    "TLD": partial(OpenCvTracker, lambda: cv2.legacy.TrackerTLD.create()),
    "MedianFlow": partial(OpenCvTracker, lambda: cv2.legacy.TrackerMedianFlow.create()),
    "CamShift": partial(OpenCvTracker, _CamShift),
}
