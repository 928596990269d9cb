"""The keyframe database: thumbnails of the scene, each with the orientation of its capture.

Keyframes whose relative orientations are known form a submap. A new submap begins when
relocalization fails, and is merged into an older one as soon as one frame matches both.
"""

import math
from dataclasses import dataclass, replace

from firmware_app.estimation.lens import Lens
from firmware_app.estimation.odometry.registration import Thumbnail
from firmware_app.geometry import Pair
from firmware_app.gimbal.protocol import wrap_angle_deg

MAX_KEYFRAMES = 160  # of 28 kB each
_MAX_NEARBY = 4  # day, night, and two spares
_NEAR_FOVS = 0.25
_OVERLAPPING_FOVS = 0.6
_NEAR_ZOOM_RATIO = 1.25
_SCALE_RANGE = 0.65, 3.2  # within which a keyframe can be matched
_MAX_MISSES = 3  # after which another is added there, as the scene or its lighting has changed
_MAX_HITS = 10


@dataclass(eq=False)
class Keyframe:
    """A thumbnail at a known orientation, with the history of its checks."""

    number: int
    thumbnail: Thumbnail
    orientation_deg: Pair
    submap: int
    hits: int = 0
    misses: int = 0  # since the last hit
    checked_s: float = -math.inf

    def compute_scale(self, lens: Lens) -> float:
        """The magnification of `lens` relative to this keyframe."""
        return lens.focal_px / self.thumbnail.lens.focal_px

    def is_matchable(self, lens: Lens) -> bool:
        return _SCALE_RANGE[0] < self.compute_scale(lens) < _SCALE_RANGE[1]

    def compute_separation_deg(self, orientation_deg: Pair) -> Pair:
        right_deg, up_deg = self.orientation_deg
        return abs(wrap_angle_deg(right_deg - orientation_deg[0])), abs(up_deg - orientation_deg[1])

    def covers_orientation(self, orientation_deg: Pair) -> bool:
        """Whether `orientation_deg` is well inside its field of view."""
        x_deg, y_deg = self.compute_separation_deg(orientation_deg)
        width_deg, height_deg = self.thumbnail.lens.fov_deg
        return x_deg < _NEAR_FOVS * width_deg and y_deg < _NEAR_FOVS * height_deg

    def record_check(self, is_match: bool, now_s: float) -> None:
        self.hits = min(self.hits + is_match, _MAX_HITS)
        self.misses = 0 if is_match else self.misses + 1
        self.checked_s = now_s


class KeyframeDatabase:
    """A bounded set of keyframes, and each submap's uncertainty. A lower submap is older."""

    def __init__(self, keyframes: list[Keyframe], uncertainties_deg: dict[int, float]) -> None:
        self.all = [replace(keyframe, misses=0, checked_s=-math.inf) for keyframe in keyframes]
        self.uncertainties_deg = dict(uncertainties_deg)
        self.revision = 0
        self._last_number = max((keyframe.number for keyframe in keyframes), default=0)

    def find_neighbors(
        self, orientation_deg: Pair, lens: Lens
    ) -> tuple[list[Keyframe], list[Keyframe]]:
        """The keyframes of nearly this orientation and zoom, and the others that overlap it."""
        width_deg, height_deg = lens.fov_deg
        near = []
        overlapping = []
        for keyframe in self.all:
            x_deg, y_deg = keyframe.compute_separation_deg(orientation_deg)
            fovs = max(x_deg / width_deg, y_deg / height_deg)
            scale = keyframe.compute_scale(lens)
            if fovs < _NEAR_FOVS and 1 / _NEAR_ZOOM_RATIO < scale < _NEAR_ZOOM_RATIO:
                near.append(keyframe)
            elif keyframe.is_matchable(lens) and fovs < _OVERLAPPING_FOVS + (scale - 1) / 2:
                overlapping.append(keyframe)
        return near, overlapping

    def add_if_novel(self, thumbnail: Thumbnail, orientation_deg: Pair, submap: int) -> None:
        """Add a keyframe, unless a nearby one of `submap` still matches. It may evict another."""
        near = self.find_neighbors(orientation_deg, thumbnail.lens)[0]
        if any(keyframe.misses < _MAX_MISSES and keyframe.submap == submap for keyframe in near):
            return
        if len(near) >= _MAX_NEARBY:
            self.all.remove(min(near, key=lambda keyframe: (keyframe.hits, -keyframe.number)))
        elif len(self.all) >= MAX_KEYFRAMES:
            self.all.remove(min(self.all, key=_compute_priority))
        self._last_number += 1
        self.all.append(Keyframe(self._last_number, thumbnail, orientation_deg, submap))
        self.revision += 1

    def create_submap(self, uncertainty_deg: float) -> int:
        """Return a new submap's number, and drop the submaps that have no keyframes."""
        submap = max(self.uncertainties_deg, default=-1) + 1
        used = {keyframe.submap for keyframe in self.all}
        retained = {each: deg for each, deg in self.uncertainties_deg.items() if each in used}
        self.uncertainties_deg = retained | {submap: uncertainty_deg}
        return submap

    def move_submap(self, submap: int, offset_deg: Pair, destination: int) -> None:
        """Shift the keyframes of `submap`, and assign them to the submap `destination`."""
        for keyframe in self.all:
            if keyframe.submap == submap:
                right_deg, up_deg = keyframe.orientation_deg
                keyframe.orientation_deg = right_deg + offset_deg[0], up_deg + offset_deg[1]
                keyframe.submap = destination
        self.revision += 1

    def drop_submap(self, submap: int) -> None:
        self.all = [keyframe for keyframe in self.all if keyframe.submap != submap]
        self.revision += 1


def _compute_priority(keyframe: Keyframe) -> tuple[int, float]:
    """Wide keyframes are evicted last, as they serve any zoom; then the recently checked."""
    return -round(math.log2(keyframe.thumbnail.lens.focal_px)), keyframe.checked_s
