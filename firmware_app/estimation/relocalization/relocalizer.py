"""Schedules keyframe checks and global searches, applies their results, and adds keyframes."""

import enum
import math
from collections.abc import Generator
from typing import NamedTuple

from firmware_app.estimation.odometry.visual_odometry import VisualOdometry
from firmware_app.estimation.orientation import OrientationEstimate
from firmware_app.estimation.relocalization.keyframes import Keyframe
from firmware_app.estimation.relocalization.matching import EdgeMap
from firmware_app.estimation.relocalization.place_recognition import (
    PoseCorrection,
    QueryFrame,
    is_coarse_match,
    search_keyframes,
    verify_keyframe,
    verify_nearby,
)
from firmware_app.estimation.zoom import ZoomEstimator

# Between checks:
_LOST_INTERVAL_S = 0.15
_MOVING_INTERVAL_S = 0.3
_STATIONARY_INTERVAL_S = 1.5
# Exponential backoff between failed searches at one orientation:
_MIN_BACKOFF_S = 1.0
_MAX_BACKOFF_S = 30.0
_SEARCH_STRIDE_FOVS = 0.2  # a move that justifies another search
_MAX_STEADY_DEG_S = 5.0
_MOVING_DRIFT_FOVS = 0.001  # the drift of a rotation by a tenth of the field of view
_MAX_SHARP_FOVS_PER_S = 0.9  # a faster rotation blurs the image too much for a keyframe
_MIN_TEXTURED_RATIO = 0.4
_MIN_KEYFRAME_INLIER_RATIO = 0.7  # with fewer, moving objects cover too much of the image
_MIN_CONTRAST = 2.0  # standard deviation, in grey levels


class _State(enum.Enum):
    TRACKING = enum.auto()  # anchored; only older submaps are searched, to merge with them
    CONTRADICTED = enum.auto()  # anchored, but every nearby keyframe failed its last check
    LOST = enum.auto()  # not anchored; searches also vary the zoom and the tilt


class _Task(enum.Enum):
    CHECK = enum.auto()  # match one keyframe near the estimated orientation
    SEARCH = enum.auto()  # advance the global search, if one is running or due


class _RunningSearch(NamedTuple):
    steps: Generator[bool, None, PoseCorrection | None]
    is_query_steady: bool  # or else it may be blurred


class Relocalizer:
    """Corrects the orientation from keyframes, with at most one small task per frame."""

    def __init__(self, orientation: OrientationEstimate, zoom: ZoomEstimator) -> None:
        self._orientation = orientation
        self._zoom = zoom
        self._keyframes = orientation.keyframes
        self._task = _Task.SEARCH  # of the latest frame
        self._checked_s = -math.inf
        self._are_neighbors_failing = False
        self._last_anchored: Keyframe | None = None  # the latest anchored frame; not stored
        self._search: _RunningSearch | None = None
        self._edge_maps: dict[Keyframe, EdgeMap] = {}
        self._search_ended_s = -math.inf
        self._search_origin_deg = (0.0, 0.0)
        self._stride_deg = 0.0
        self._backoff_s = 0.0
        self.is_search_exhausted = False  # a whole search has failed since the last correction

    @property
    def _state(self) -> _State:
        if not self._orientation.is_anchored:
            return _State.LOST
        return _State.CONTRADICTED if self._are_neighbors_failing else _State.TRACKING

    def process_frame(self, odometry: VisualOdometry, now_s: float) -> bool:
        """Run one task on the latest frame. Returns whether it checked or matched a keyframe."""
        orientation = self._orientation
        thumbnail = odometry.thumbnail
        if thumbnail is None:
            return False
        orientation_deg = orientation.orientation_deg
        if orientation.is_anchored:
            self._last_anchored = Keyframe(0, thumbnail, orientation_deg, orientation.submap)
        self._task = self._choose_task(thumbnail.lens.fov_deg[0], now_s)
        is_check = self._task is _Task.CHECK
        has_work = is_check or self._search or self._is_search_due(now_s)
        is_idle = orientation.is_anchored and self._keyframes.all and not has_work
        if is_idle or thumbnail.grey.std() < _MIN_CONTRAST:
            return False

        zero_elevation_deg = orientation.zero_elevation_deg
        query = QueryFrame(thumbnail, orientation_deg, self._zoom.factor, zero_elevation_deg)
        registration = odometry.registration
        speed_deg_s = math.hypot(*orientation.speed_deg_s)
        near, overlapping = self._keyframes.find_neighbors(orientation_deg, thumbnail.lens)
        keyframe = self._choose_keyframe(near, overlapping) if is_check else None
        if is_check:
            correction = keyframe and self._check_keyframe(query, keyframe, now_s)
            self._checked_s = now_s
            self._are_neighbors_failing = bool(near) and all(each.misses for each in near)
        else:
            is_steady = registration.rotation is not None and speed_deg_s < _MAX_STEADY_DEG_S
            correction = self._advance_search(query, now_s, is_steady)
        if correction:
            self._apply_correction(correction)
            thumbnail = thumbnail._replace(lens=thumbnail.lens.with_zoom(correction.zoom_ratio))
        elif is_check and self._state is _State.LOST:
            self._close_odometry_gap(query)

        is_sharp = speed_deg_s < _MAX_SHARP_FOVS_PER_S * thumbnail.lens.fov_deg[0]
        if registration.rotation and is_sharp:
            known = filter(None, [*near, *overlapping, self._last_anchored])
            covering = [each for each in known if each.covers_orientation(orientation_deg)]
            was_checked = is_check and (keyframe in covering or self._last_anchored in covering)
            # With little texture, a miss is conclusive only after a whole search has failed.
            is_miss = was_checked and registration.textured_ratio > _MIN_TEXTURED_RATIO
            if self._state is _State.LOST:
                self._handle_lost(is_miss or (self.is_search_exhausted and bool(covering)))
            if self._may_add_keyframe and registration.inlier_ratio > _MIN_KEYFRAME_INLIER_RATIO:
                corrected_deg = orientation.orientation_deg
                self._keyframes.add_if_novel(thumbnail, corrected_deg, orientation.submap)
        return keyframe is not None or correction is not None

    def restart_search(self) -> None:
        """Allow a new search at once, because the estimate has changed."""
        self._search = None
        self._backoff_s = 0.0
        self.is_search_exhausted = False
        self._edge_maps = {}

    def _choose_task(self, fov_deg: float, now_s: float) -> _Task:
        if self._task is _Task.CHECK:  # a search gets every other frame, at any frame rate
            return _Task.SEARCH
        if self._state is _State.LOST:
            interval_s = _LOST_INTERVAL_S
        elif self._orientation.drift_deg > _MOVING_DRIFT_FOVS * fov_deg or self._zoom.is_moving:
            interval_s = _MOVING_INTERVAL_S
        else:
            interval_s = _STATIONARY_INTERVAL_S
        return _Task.CHECK if now_s - self._checked_s >= interval_s else _Task.SEARCH

    @property
    def _may_add_keyframe(self) -> bool:
        # Until a search resolves a contradiction, a keyframe might get the wrong orientation.
        if self._state is _State.LOST or (self._state is _State.CONTRADICTED and self._search):
            return False
        return self._task is _Task.CHECK or not self._keyframes.all

    def _choose_keyframe(
        self, near: list[Keyframe], overlapping: list[Keyframe]
    ) -> Keyframe | None:
        if self._orientation.is_anchored and near:  # round robin, so that submaps are merged
            return min(near, key=lambda keyframe: keyframe.checked_s)

        def rank_keyframe(keyframe: Keyframe) -> tuple[float, ...]:
            separation_deg = keyframe.compute_separation_deg(self._orientation.orientation_deg)
            return keyframe.misses, keyframe not in near, math.hypot(*separation_deg)

        return min(near + overlapping, key=rank_keyframe, default=None)

    def _check_keyframe(
        self, query: QueryFrame, keyframe: Keyframe, now_s: float
    ) -> PoseCorrection | None:
        if self._state is _State.LOST:
            correction = verify_nearby(query, keyframe)
        else:
            correction = verify_keyframe(query, keyframe)
        keyframe.record_check(correction is not None, now_s)
        return correction

    def _apply_correction(self, correction: PoseCorrection) -> None:
        orientation = self._orientation
        zoom = self._zoom
        self._last_anchored = None
        if self._state is not _State.TRACKING or correction.keyframe.submap < orientation.submap:
            self.restart_search()
        self._are_neighbors_failing = False
        orientation.apply_correction(correction)
        zoom.factor *= correction.zoom_ratio
        if orientation.is_localized and zoom.fit.is_confirmed and not zoom.is_confident:
            zoom.confirm_scale()

    def _close_odometry_gap(self, query: QueryFrame) -> None:
        """Anchor again without a keyframe, if the image matches the last anchored frame."""
        if self._last_anchored and is_coarse_match(query, self._last_anchored):
            self._orientation.clear_odometry_gap()
        if self._orientation.is_anchored:
            self._search = None
            self.is_search_exhausted = False

    def _handle_lost(self, is_estimate_refuted: bool) -> None:
        """Invalidate a refuted estimate, and start a submap if no keyframe can match."""
        if is_estimate_refuted:
            self._orientation.invalidate()
            self._zoom.invalidate()
        if self.is_search_exhausted or not self._keyframes.all:
            self._orientation.start_submap()
            self.restart_search()

    def _is_search_due(self, now_s: float) -> bool:
        oldest_submap = min(self._keyframes.uncertainties_deg, default=0)
        if self._state is _State.TRACKING and self._orientation.submap <= oldest_submap:
            return False
        return self._has_moved(stride_count=1) or now_s - self._search_ended_s >= self._backoff_s

    def _has_moved(self, stride_count: int) -> bool:
        """Whether the orientation is that far from the one at which the latest search began."""
        distance_deg = math.dist(self._orientation.orientation_deg, self._search_origin_deg)
        return distance_deg > stride_count * self._stride_deg

    def _start_search(self, query: QueryFrame, is_steady: bool) -> _RunningSearch:
        keyframes = self._keyframes.all
        if self._state is _State.TRACKING:
            keyframes = [each for each in keyframes if each.submap < self._orientation.submap]
        cached = self._edge_maps.keys() & keyframes
        self._edge_maps = {keyframe: self._edge_maps[keyframe] for keyframe in cached}
        self._search_origin_deg = query.orientation_deg
        self._stride_deg = _SEARCH_STRIDE_FOVS * query.thumbnail.lens.fov_deg[0]
        is_exhaustive = self._state is _State.LOST
        steps = search_keyframes(query, list(keyframes), self._edge_maps, is_exhaustive)
        return _RunningSearch(steps, is_steady)

    def _advance_search(
        self, query: QueryFrame, now_s: float, is_steady: bool
    ) -> PoseCorrection | None:
        if self._search is None:
            if not self._is_search_due(now_s):
                return None
            self._search = self._start_search(query, is_steady)
        try:
            is_speculative = next(self._search.steps)
        except StopIteration as end:
            return self._finish_search(query, end.value, now_s)
        # Once the gimbal has moved on or stopped, a new query beats a less likely hypothesis.
        has_stopped = is_steady and not self._search.is_query_steady
        if (is_speculative and self._has_moved(stride_count=2)) or has_stopped:
            self._search = None
            self._backoff_s = 0.0
        return None

    def _finish_search(
        self, query: QueryFrame, candidate: PoseCorrection | None, now_s: float
    ) -> PoseCorrection | None:
        self._search = None
        self._search_ended_s = now_s
        correction = candidate and self._confirm_candidate(query, candidate)
        is_gated = not self._are_neighbors_failing
        if correction and is_gated and not self._orientation.is_plausible(correction):
            correction = None
            candidate = None
        if candidate:
            self._backoff_s = 0.0
        else:
            self._backoff_s = min(max(2 * self._backoff_s, _MIN_BACKOFF_S), _MAX_BACKOFF_S)
            self.is_search_exhausted |= self._state is _State.LOST
        return correction

    def _confirm_candidate(
        self, query: QueryFrame, candidate: PoseCorrection
    ) -> PoseCorrection | None:
        """Verify a search's result on the latest frame, since the search's query is stale."""
        matched = candidate.keyframe
        prior = candidate.offset_deg, candidate.zoom_ratio
        thumbnail, orientation_deg, *_ = query.with_correction(*prior)
        near, overlapping = self._keyframes.find_neighbors(orientation_deg, thumbnail.lens)
        same_submap = (each for each in near + overlapping if each.submap == matched.submap)
        nearest = matched if matched in near else next(same_submap, matched)
        keyframes = dict.fromkeys([nearest, matched])
        return next(
            filter(None, (verify_keyframe(query, each, *prior) for each in keyframes)), None
        )
