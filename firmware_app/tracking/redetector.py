"""Re-detection of a lost target with the long-term model, one window per frame; no detector."""

import math

import cv2
import numpy as np

from firmware_app.geometry import Box, Image, get_image_bounds
from firmware_app.tracking.colour import quantize_colours
from firmware_app.tracking.patches import extract_patch
from firmware_app.tracking.track import ProbeResult, Track

_MIN_SIMILARITY = 0.33  # 1 is typical of the target
_GOLDEN_ANGLE = 2.4
_STRIDE = 3.0  # in target sizes
# Resolution of the colour likelihood map:
_POINTS_PER_TARGET_SIDE = 4
_MAX_MAP_POINTS = 160 * 120
_SCALES = (1.0, 1.0, 0.75, 1.0, 1.33)  # one per map, as the target may return at another distance
_PROPOSALS_PER_MAP = 6


def compute_spiral_box(image_bounds: Box, origin: Box, index: int, stride: float) -> Box:
    """Return box `index` of a Fermat spiral around `origin`, spaced about `stride` box sizes."""
    origin = origin.clamp_to(image_bounds)
    angle = _GOLDEN_ANGLE * index
    radius = 0.6 * stride * origin.side * math.sqrt(index)
    box = origin.translate_by(radius * math.cos(angle), radius * math.sin(angle))
    return box.clamp_to(image_bounds)


class Redetector:
    """Cycles through three proposals: the long-term peak, a growing spiral, and colour maxima."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._step_count = 0
        self._map_count = 0
        self._proposals: list[Box] = []

    def find_candidate(self, track: Track, image: Image, expected_box: Box) -> ProbeResult | None:
        """Probe the next proposal; return it if it resembles the target and is off the track."""
        self._step_count += 1
        if self._step_count % 3 == 0:
            self._proposals = self._proposals or self._propose_by_colour(track, image, expected_box)
            proposal = self._proposals.pop(0)
        elif self._step_count % 3 == 1 and track.long_term_box:
            proposal = Box.from_centre(track.long_term_box.centre, expected_box.size)
        else:
            point_count = int((max(image.shape) / expected_box.side / _STRIDE) ** 2) + 3
            index = 2 * self._step_count // 3 % min(3 + self._step_count // 4, point_count)
            proposal = compute_spiral_box(get_image_bounds(image), expected_box, index, _STRIDE)
        result = track.probe_box(image, proposal)
        if result.similarity < _MIN_SIMILARITY or result.box.iou(track.box) > 0.5:
            return None
        # Recentred, as the cosine window attenuates. A match at another size may be a chance one.
        sizes = dict.fromkeys((proposal.size, expected_box.size))
        results = (track.probe_box(image, Box.from_centre(result.box.centre, s)) for s in sizes)
        return max(results, key=lambda each: each.similarity)

    def _propose_by_colour(self, track: Track, image: Image, expected_box: Box) -> list[Box]:
        """Return maxima of the colour likelihood map, best first. Noise varies successive maps."""
        image_bounds = get_image_bounds(image)
        expected_box = expected_box.scale_by(_SCALES[self._map_count % len(_SCALES)])
        max_scale = math.sqrt(_MAX_MAP_POINTS / image_bounds.area)
        scale = min(_POINTS_PER_TARGET_SIDE / expected_box.side, max_scale)
        columns, rows = (max(round(side * scale), 1) for side in image_bounds.size)
        scores = np.random.default_rng(self._map_count).random((rows, columns), np.float32)
        scores *= 0.04 * (self._map_count % 3)
        self._map_count += 1
        if (likelihood := track.long_term.model.likelihood) is not None:
            colour_bins = quantize_colours(extract_patch(image, image_bounds, columns, rows), 1)
            kernel_size = [max(round(0.8 * side * scale), 1) for side in expected_box.size]
            scores += cv2.blur(likelihood.take(colour_bins), kernel_size)
        proposals = []
        suppressed_side = 1.6 * scale * max(expected_box.size)
        for _ in range(_PROPOSALS_PER_MAP):
            column, row = cv2.minMaxLoc(scores)[3]
            centre = (column + 0.5) / scale, (row + 0.5) / scale
            proposals.append(Box.from_centre(centre, expected_box.size))
            suppressed = Box.from_centre((column, row), (suppressed_side, suppressed_side))
            cv2.rectangle(scores, [round(value) for value in suppressed], (-1,), cv2.FILLED)
        return proposals
