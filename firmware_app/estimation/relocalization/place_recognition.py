"""Finds the keyframe that a frame shows: coarse ranking by edge maps, then fine verification."""

import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

from firmware_app.estimation.odometry.registration import Thumbnail
from firmware_app.estimation.relocalization.keyframes import Keyframe
from firmware_app.estimation.relocalization.matching import (
    EdgeMap,
    KeyframeMatch,
    ViewDirection,
    choose_cell_deg,
    match_thumbnails,
)
from firmware_app.geometry import Pair
from firmware_app.gimbal.protocol import wrap_angle_deg

# Edge map scores, in standard deviations:
_MIN_CANDIDATE_SCORE = 5.0
_MIN_SIGNIFICANT_SCORE = 18.0
_SMALL_OFFSET_FOVS = 0.05
_MAX_VERIFICATIONS = 4
# Costs, in edge map correlations:
_STEP_BUDGET = 20  # about 3 ms
_EDGE_MAP_COST = 4
_MIN_STRONG_INLIERS = 8
_MIN_STRONG_INLIER_RATIO = 0.6
_MIN_SIMILARITY = 0.85
_MAX_EDGE_ONLY_ZOOM = 1.3
_SAME_OFFSET_DEG = 2.0
_NEARBY_DEG = 8.0
_AMBIGUITY_RATIO = 1.4
_ZOOM_HYPOTHESES = [1.12**step for step in range(1, 13)]
_KEYFRAMES_PER_ZOOM = 6
_TILT_HYPOTHESES_DEG = (-18, 18)


class QueryFrame(NamedTuple):
    """A frame to localize, with the current estimate of its orientation and zoom."""

    thumbnail: Thumbnail
    orientation_deg: Pair
    zoom: float
    zero_elevation_deg: float

    def with_correction(self, offset_deg: Pair, zoom_ratio: float) -> "QueryFrame":
        thumbnail = self.thumbnail._replace(lens=self.thumbnail.lens.with_zoom(zoom_ratio))
        right_deg, up_deg = self.orientation_deg
        corrected_deg = right_deg + offset_deg[0], up_deg + offset_deg[1]
        return QueryFrame(thumbnail, corrected_deg, self.zoom * zoom_ratio, self.zero_elevation_deg)


class PoseCorrection(NamedTuple):
    """What a keyframe match adds to a query's orientation, and multiplies its zoom by."""

    keyframe: Keyframe
    offset_deg: Pair
    zoom_ratio: float
    corrected_zoom: float
    match: KeyframeMatch

    def is_strong_match(self) -> bool:
        """Whether the evidence justifies a jump of the estimate."""
        match = self.match
        # After a change of lighting only the edges match. But in a narrow view, the edges of one
        # wall of windows or row of seats also match the next.
        is_wide = self.corrected_zoom < _MAX_EDGE_ONLY_ZOOM
        do_edges_suffice = is_wide and match.inlier_ratio >= _MIN_STRONG_INLIER_RATIO
        return match.inlier_count >= _MIN_STRONG_INLIERS and (
            do_edges_suffice or match.compute_similarity() > _MIN_SIMILARITY
        )


class _Candidate(NamedTuple):
    score: float
    keyframe: Keyframe
    offset_deg: Pair  # coarse


def verify_keyframe(
    query: QueryFrame, keyframe: Keyframe, prior_deg: Pair = (0, 0), prior_zoom_ratio: float = 1
) -> PoseCorrection | None:
    """Match finely. It succeeds only if the query, corrected by the priors, is nearly right."""
    initial = query.with_correction(prior_deg, prior_zoom_ratio)
    keyframe_direction, initial_direction = (
        ViewDirection(right_deg, up_deg + query.zero_elevation_deg)
        for right_deg, up_deg in (keyframe.orientation_deg, initial.orientation_deg)
    )
    match = match_thumbnails(
        keyframe.thumbnail, keyframe_direction, initial.thumbnail, initial_direction
    )
    if match is None:
        return None
    # Unwrap around the keyframe, so that a pan of 170 is not taken for one of -190.
    keyframe_deg = keyframe_direction.azimuth_deg
    right_deg = keyframe_deg + wrap_angle_deg(match.direction.azimuth_deg - keyframe_deg)
    up_deg = match.direction.elevation_deg - query.zero_elevation_deg
    offset_deg = right_deg - query.orientation_deg[0], up_deg - query.orientation_deg[1]
    zoom_ratio = match.focal_px / query.thumbnail.lens.focal_px
    return PoseCorrection(keyframe, offset_deg, zoom_ratio, query.zoom * zoom_ratio, match)


def verify_nearby(query: QueryFrame, keyframe: Keyframe) -> PoseCorrection | None:
    """Match after a possible slip. Patterns repeat, so a large offset needs a strong match."""
    candidate = next(_score_keyframes(query, [keyframe], {}))
    if not (candidate and math.hypot(*candidate.offset_deg) < _NEARBY_DEG):
        return None
    correction = verify_keyframe(query, keyframe, candidate.offset_deg)
    if correction and not _is_small_offset(query, correction.offset_deg):
        return correction if correction.is_strong_match() else None
    return correction


def is_coarse_match(query: QueryFrame, keyframe: Keyframe) -> bool:
    """Whether the edge maps align as estimated. It needs less texture than a verification."""
    candidate = next(_score_keyframes(query, [keyframe], {}))
    if candidate is None or candidate.score <= _MIN_SIGNIFICANT_SCORE:
        return False
    return _is_small_offset(query, candidate.offset_deg)


def _is_small_offset(query: QueryFrame, offset_deg: Pair) -> bool:
    return math.hypot(*offset_deg) < _SMALL_OFFSET_FOVS * query.thumbnail.lens.fov_deg[0]


def search_keyframes(
    query: QueryFrame,
    keyframes: list[Keyframe],
    edge_map_cache: dict[Keyframe, EdgeMap],
    is_exhaustive: bool,
) -> Generator[bool, None, PoseCorrection | None]:
    """Search all `keyframes` in bounded steps, also at other zooms and tilts if `is_exhaustive`.

    Each step yields whether the search is past the two likeliest hypotheses.
    """
    keyframes = sorted(
        keyframes, key=lambda each: math.hypot(*each.compute_separation_deg(query.orientation_deg))
    )
    hypotheses = _generate_hypotheses(query.zoom, is_exhaustive)
    for index, (prior_deg, zoom_ratio, max_count) in enumerate(hypotheses):
        hypothesis = query.with_correction(prior_deg, zoom_ratio)
        matchable = [each for each in keyframes if each.is_matchable(hypothesis.thumbnail.lens)]
        candidates = []
        cost = _EDGE_MAP_COST
        cached_count = len(edge_map_cache)
        for candidate in _score_keyframes(hypothesis, matchable[:max_count], edge_map_cache):
            candidates += [candidate] if candidate else []
            cost += 1 + _EDGE_MAP_COST * (len(edge_map_cache) - cached_count)
            cached_count = len(edge_map_cache)
            if cost >= _STEP_BUDGET:
                cost = 0
                yield index > 1
        candidates.sort(key=lambda each: -each.score)
        corrections = []
        for _, keyframe, (right_deg, up_deg) in candidates[:_MAX_VERIFICATIONS]:
            yield index > 1
            offset_deg = prior_deg[0] + right_deg, prior_deg[1] + up_deg
            correction = verify_keyframe(query, keyframe, offset_deg, zoom_ratio)
            if correction and correction.is_strong_match():
                corrections.append(correction)
        if corrections:
            return _select_unambiguous(corrections)
    return None


def _generate_hypotheses(
    zoom: float, is_exhaustive: bool
) -> Iterator[tuple[Pair, float, int | None]]:
    """Each is an offset in degrees, a zoom ratio, and the number of keyframes to try it on."""
    yield (0, 0), 1, None
    if is_exhaustive:
        if zoom > _ZOOM_HYPOTHESES[0]:
            yield (0, 0), 1 / zoom, None
        yield from (((0, 0), other / zoom, _KEYFRAMES_PER_ZOOM) for other in _ZOOM_HYPOTHESES)
        yield from (((0, up_deg), 1, None) for up_deg in _TILT_HYPOTHESES_DEG)


def _score_keyframes(
    query: QueryFrame, keyframes: list[Keyframe], edge_map_cache: dict[Keyframe, EdgeMap]
) -> Iterator[_Candidate | None]:
    """Correlate edge maps. Yields once for each keyframe: None if its score is too low."""
    query_right_deg, query_up_deg = query.orientation_deg
    query_maps: dict[float, EdgeMap] = {}  # by cell size
    for keyframe in keyframes:
        right_deg, up_deg = keyframe.orientation_deg
        thumbnail = keyframe.thumbnail
        cell_deg = choose_cell_deg(thumbnail.lens)
        if keyframe not in edge_map_cache:
            elevation_deg = up_deg + query.zero_elevation_deg
            edge_map_cache[keyframe] = EdgeMap.from_thumbnail(thumbnail, elevation_deg, cell_deg)
        if cell_deg not in query_maps:
            elevation_deg = query_up_deg + query.zero_elevation_deg
            query_maps[cell_deg] = EdgeMap.from_thumbnail(query.thumbnail, elevation_deg, cell_deg)
        score, x_deg, y_deg = edge_map_cache[keyframe].find_shift(query_maps[cell_deg])
        right_deg = wrap_angle_deg(right_deg + x_deg - query_right_deg)
        offset_deg = right_deg, up_deg + y_deg - query_up_deg
        yield _Candidate(score, keyframe, offset_deg) if score > _MIN_CANDIDATE_SCORE else None


def _select_unambiguous(corrections: list[PoseCorrection]) -> PoseCorrection | None:
    """Ratio test within the oldest submap. If ambiguous, accept only the current estimate."""
    oldest_submap = min(each.keyframe.submap for each in corrections)
    corrections = [each for each in corrections if each.keyframe.submap == oldest_submap]
    best = max(corrections, key=lambda each: each.match.inlier_count)
    best_count = best.match.inlier_count
    similar = [
        each for each in corrections if each.match.inlier_count * _AMBIGUITY_RATIO > best_count
    ]
    if all(_is_same_offset(each.offset_deg, best.offset_deg) for each in similar):
        return best
    return next((each for each in similar if _is_same_offset(each.offset_deg, (0, 0))), None)


def _is_same_offset(first: Pair, second: Pair) -> bool:
    return math.hypot(wrap_angle_deg(first[0] - second[0]), first[1] - second[1]) < _SAME_OFFSET_DEG
