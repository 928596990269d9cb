"""A detector that reuses earlier runs on the same frame, so that fitting is not bound by it."""

import math
import pickle
import zlib
from pathlib import Path

import cv2
from platformdirs import user_cache_path

from benchmarks.folds import load_detector
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import Detector
from firmware_app.geometry import Box, Image, get_image_bounds

CACHE_DIRECTORY = user_cache_path("followcam") / "measurements"
_MIN_COVERAGE = 0.7
_MAX_SCALE_RATIO = 1.6
_REGION_MARGIN = 1.2  # a new run covers more than its request, to serve later requests too
_MIN_SCORE = 0.1


def _identify_frame(image: Image) -> tuple[int, bool]:
    """Return a checksum that a frame shares with its mirror image, and which of the two it is."""
    checksums = [zlib.crc32(image[::16, ::step].tobytes()) for step in (8, -8)]
    return min(checksums), checksums[1] < checksums[0]


def _mirror_box(box: Box, image: Image, is_mirrored: bool) -> Box:
    return box._replace(x=image.shape[1] - box.x - box.w) if is_mirrored else box


class CachedDetector(Detector):
    """Serves a request from a run of about its region and scale. Reported figures do not use it."""

    def __init__(self, clip_name: str) -> None:
        vars(self).update(vars(load_detector()))
        self._path: Path = CACHE_DIRECTORY / f"{clip_name}.pickle"
        is_cached = self._path.is_file()
        self._runs, self._embeddings = (
            pickle.loads(self._path.read_bytes()) if is_cached else ({}, {})
        )

    def save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_bytes(pickle.dumps((self._runs, self._embeddings)))

    def detect_region(self, image: Image, region: Box, compute_budget: float, threshold: float):
        key, is_mirrored = _identify_frame(image)
        region = _mirror_box(region, image, is_mirrored)
        scale = math.sqrt(compute_budget / region.area)
        runs = self._runs.setdefault(key, [])
        rows = next(
            (
                rows
                for covered, run_scale, rows in runs
                if Box(*covered).intersection(region).area > _MIN_COVERAGE * region.area
                and 1 / _MAX_SCALE_RATIO < run_scale / scale < _MAX_SCALE_RATIO
            ),
            None,
        )
        if rows is None:
            covered = region.scale_by(_REGION_MARGIN).clamp_to(get_image_bounds(image))
            source = cv2.flip(image, 1) if is_mirrored else image
            found = super().detect_region(source, covered, scale**2 * covered.area, _MIN_SCORE)
            rows = [(each.label, each.score, tuple(each.box)) for each in found]
            runs.append((tuple(covered), scale, rows))
        return [
            Detection(label, score, _mirror_box(Box(*box), image, is_mirrored))
            for label, score, box in rows
            if score > threshold and region.contains(Box(*box).centre)
        ]

    def compute_embedding(self, image: Image, box: Box):
        key, is_mirrored = _identify_frame(image)
        key = key, *map(round, _mirror_box(box, image, is_mirrored))
        if key not in self._embeddings:
            self._embeddings[key] = super().compute_embedding(image, box)
        return self._embeddings[key]
