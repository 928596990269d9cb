"""Decides when the detector runs, where, and names the trigger."""

import math
from collections import Counter
from collections.abc import Iterator

from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.target_tracker import TargetTracker
from firmware_app.association.tracks import TrackSet
from firmware_app.detection.detector import DetectionRequest, EmbeddingQuery
from firmware_app.geometry import Box, clamp

# Input pixels, as a fraction of the model's 416x416:
CROP_BUDGET = 0.21
FRAME_BUDGET = 0.8
_MIN_SCORE = 0.1
# Drift is a response under these fractions of its running mean (after Wang, Liu and Huang, 2017).
_MIN_RELATIVE_PEAK = 0.6
_MIN_RELATIVE_APCE = 0.45
_MIN_INTERVAL_S = 0.13
_MAX_SWEEP_INTERVAL_S = 0.75
_STATIC_SWEEP_INTERVAL_S = 5.0
_MAX_FOLLOW_UP_COUNT = 12
_CONFIRMED_TIMEOUT_S = 4.0
_TILE_ORIGINS = ((0.0, 0.0), (0.42, 0.0), (0.42, 0.42), (0.0, 0.42))


def create_request(
    frame: RegisteredFrame, trigger: str, box: Box | None = None, margin: float = 1.0
) -> DetectionRequest:
    """A run on the whole frame, or on `margin` sides around `box` at a scale that suits it."""
    if box is None:
        return DetectionRequest(frame.image, frame.bounds, FRAME_BUDGET, _MIN_SCORE, trigger)
    side = max(box.side, 16)
    size = max((1 + 2 * margin) * side, 1.5 * box.w), max((2 + margin) * side, 1.5 * box.h)
    region = Box.from_centre(box.centre, size).clamp_to(frame.bounds)
    budget = clamp(CROP_BUDGET * (region.area / (3 * side) ** 2) ** 0.7, CROP_BUDGET, FRAME_BUDGET)
    return DetectionRequest(frame.image, region, budget, _MIN_SCORE, trigger)


class DetectionScheduler:
    """The detector sleeps until a trigger fires. Without a target, it sweeps ever more slowly."""

    def __init__(self, tracks: TrackSet, period_s: float | None) -> None:
        self._tracks = tracks
        self._period_s = period_s or math.inf
        self._requested_s = -math.inf
        self._wide_s = -math.inf  # of the latest run on more than the target's surroundings
        self._box: Box | None = None  # the target at the latest run
        self._has_drifted = False  # since the latest run
        self._swept_frame: RegisteredFrame | None = None
        self._tile_count = 0
        self.restart_sweep()

    def restart_sweep(self) -> None:
        self._sweep_count = 0
        self._static_count = 0
        self._follow_up_counts = Counter[int]()  # of the filter's track

    def observe_target(self, target: TargetTracker) -> None:
        """Call this on every frame, so that drift during a detector run is not missed."""
        peak, apce = target.filter.relative_response
        self._has_drifted |= peak < _MIN_RELATIVE_PEAK or apce < _MIN_RELATIVE_APCE

    def schedule_run(
        self,
        frame: RegisteredFrame,
        idle_s: float,
        target: TargetTracker | None,
        is_acquiring: bool,
        candidate: Box | None,
        is_previewing: bool,
    ) -> DetectionRequest | None:
        """`idle_s` counts from the latest result. `candidate` is a detection to be confirmed."""
        if not (target and target.is_steady) and frame.is_blank:
            self.restart_sweep()  # for when the light returns
            return None
        request = None
        if candidate:
            request = create_request(frame, "acquire", candidate)
        elif target and target.state == "tracking":
            request = self._schedule_tracking(frame, target)
            if not is_acquiring:
                self.restart_sweep()
        elif target:
            request = self._schedule_search(frame, idle_s, target)
        # Beside a tracked target, only a change in the image is worth a sweep.
        may_sweep = is_acquiring and not request
        if may_sweep and target:
            may_sweep = target.state == "tracking" and idle_s > 0.5 and self._has_changed(frame)
        if may_sweep:
            request = self._schedule_sweep(frame, idle_s, "acquire")
        if is_previewing and frame.time_s - self._wide_s > 0.7:
            request = create_request(frame, request.trigger if request else "preview")
        if request:
            self._requested_s = frame.time_s
            self._wide_s = frame.time_s if request.region == frame.bounds else self._wide_s
            self._has_drifted = False
            self._box = target.binding.body if target else None
        return request

    def schedule_review(self, frame: RegisteredFrame) -> DetectionRequest | None:
        """A run on the whole frame to compare everyone with the target, if anything has changed."""
        if not self._has_changed(frame):
            return None
        self._swept_frame = frame
        return create_request(frame, "review")

    def _schedule_tracking(
        self, frame: RegisteredFrame, target: TargetTracker
    ) -> DetectionRequest | None:
        if target.run_count < (1 if target.model.target_class.votes else 2):
            # To learn its class and appearance, and who else is there.
            return create_request(
                frame, "acquire", target.binding.body, 1.0 if target.run_count else 4.0
            )
        if frame.time_s - self._wide_s > self._period_s:
            self._wide_s = frame.time_s
            return create_request(frame, "periodic", target.binding.body, 3.0)
        # The detector says little about an object that it rarely finds.
        elapsed_s = (frame.time_s - self._requested_s) * max(
            target.model.target_class.detection_rate, 0.25
        )
        for trigger, interval_s in self.list_triggers(frame, target):
            if elapsed_s >= max(interval_s, _MIN_INTERVAL_S) * 0.8:
                if confirmed := self._predict_confirmed_box(frame, target):
                    return create_request(frame, trigger, confirmed, 1.5)
                return create_request(
                    frame, trigger, target.binding.body, 1.4 if target.binding.peers else 1.0
                )
        return None

    def _predict_confirmed_box(self, frame: RegisteredFrame, target: TargetTracker) -> Box | None:
        """On alternate runs, where the target should be if its doubtful track is a lookalike."""
        state = target.model.confirmed_state
        is_recent = frame.time_s - state.time_s < _CONFIRMED_TIMEOUT_S
        if target.confidence > 0.7 or not is_recent or target.run_count % 2:
            return None
        box = frame.to_image(state.predict(frame.time_s, self._tracks.parameters).box)
        return None if box.scale_by(2).contains(target.binding.body.centre) else box

    def list_triggers(
        self, frame: RegisteredFrame, target: TargetTracker
    ) -> Iterator[tuple[str, float]]:
        """Yield each active trigger, with the interval between runs that it needs."""
        body, before = target.binding.body, self._box or target.binding.body
        if self._has_drifted:
            yield "apce", 0.0
        if target.is_anomalous:
            yield "appearance", 0.3
        if target.confidence < 0.95:
            yield "confidence", 0.5 * target.confidence**8
        elif target.model.posterior[target.track].prior < 0.7:  # it has only just been accepted
            yield "confidence", 0.3
        own = target.track.state
        for box, _, state in target.binding.peers:
            # The closing speed is at most the sum of the speeds, and of their error.
            speed = abs(own.velocity) + abs(state.velocity)
            speed += math.sqrt(own.velocity_variance + state.velocity_variance) * own.box.side
            gap_px = abs(box.centre[0] - body.centre[0]) - (box.w + body.w) / 2
            gap_px = max(gap_px, abs(box.centre[1] - body.centre[1]) - (box.h + body.h) / 2, 0)
            contact_s = (gap_px + 0.4 * body.side) / (speed * frame.transform.scale)
            yield "proximity", min(contact_s, 1.5)
        is_resized = (
            max(abs(math.log(a / b)) for a, b in zip(body.size, before.size, strict=True)) > 0.17
        )
        is_entering = target.track.is_at_edge and body.iou(before) < 0.6
        if is_resized or is_entering:
            yield "scale", 0.5
        if target.model.gallery.embeddings:
            yield "gallery", 0.6 * 1.3 ** len(target.model.gallery.embeddings)

    def _schedule_search(
        self, frame: RegisteredFrame, idle_s: float, target: TargetTracker
    ) -> DetectionRequest | None:
        """A doubtful or unidentified track first, and otherwise a sweep."""
        if frame.time_s - self._requested_s < _MIN_INTERVAL_S:
            return None
        trigger, model = "search" if self._sweep_count else "apce", target.model
        max_count = _MAX_FOLLOW_UP_COUNT if target.track.existence > 0 else 3
        if confirmed := self._predict_confirmed_box(frame, target):
            return create_request(frame, trigger, confirmed, 1.5)
        if target.confidence > 0.1 and self._follow_up_counts[target.track.id] < max_count:
            self._follow_up_counts = Counter(
                {target.track.id: self._follow_up_counts[target.track.id] + 1}
            )
            margin = 1.4 if self._sweep_count else 1.0
            self._sweep_count = max(self._sweep_count, 1)
            return create_request(frame, trigger, target.binding.body, margin)
        for track, hypothesis in model.posterior.items() if model.gallery.embeddings else ():
            detection_count = track.votes.total() / 80  # at a typical score, in percent
            is_similar = hypothesis.appearance.get("colour", 0) > -0.15
            is_unverified = is_similar and hypothesis.reid_weight < 0.6 and detection_count < 4
            # Whoever is entering cannot be recognized until enough of them is in view.
            is_entering = track.is_at_edge and detection_count < 8 and idle_s > 0.1
            if self._sweep_count > 1 and track.existence > 0.3 and (is_unverified or is_entering):
                return create_request(frame, "reid", self._tracks.predict_box(track, frame))
        expected = model.held_state.predict(frame.time_s, self._tracks.parameters).box
        return self._schedule_sweep(frame, idle_s, trigger, frame.to_image(expected))

    def _schedule_sweep(
        self, frame: RegisteredFrame, idle_s: float, trigger: str, expected: Box | None = None
    ) -> DetectionRequest | None:
        """Around `expected` first, then the whole frame, and tiles for small objects."""
        count = self._sweep_count
        request = create_request(frame, trigger)
        is_small = expected is None or expected.side < 0.1 * frame.bounds.side
        if expected and (count < 3 or (is_small and count % 3)):
            request = create_request(frame, trigger, expected, min(1 + count, 4))
        elif expected and not is_small and count % 3:  # the whole frame, at a lower resolution
            request = create_request(frame, trigger, expected, 20)
        elif is_small and count > 3 and count % 2:
            origin = _TILE_ORIGINS[self._tile_count % len(_TILE_ORIGINS)]
            request = request._replace(region=Box(*origin, 0.58, 0.58).to_absolute(frame.bounds))
        interval_s = min(0.036 * (count - 3), _MAX_SWEEP_INTERVAL_S)
        if idle_s < interval_s * request.compute_budget / FRAME_BUDGET:
            return None
        has_changed = self._has_changed(frame)
        is_static = not has_changed and self._static_count >= 3 * len(_TILE_ORIGINS)
        if is_static and idle_s < _STATIC_SWEEP_INTERVAL_S:
            return None
        self._swept_frame = frame
        self._static_count = 0 if has_changed else self._static_count + 1
        self._sweep_count += 1
        self._tile_count += request.region != frame.bounds
        return request

    def _has_changed(self, frame: RegisteredFrame) -> bool:
        return self._swept_frame is None or frame.differs_from(self._swept_frame)

    def create_query(self, frame: RegisteredFrame, target: TargetTracker) -> EmbeddingQuery | None:
        """Which people to embed: the target for its gallery, and tracks of uncertain identity."""
        gallery = target.model.gallery
        if target.label not in ("person", None):
            return None
        is_confident = target.confidence > self._tracks.parameters.learn_confidence
        known = []
        for track, hypothesis in target.model.posterior.items():
            is_own = is_confident and track is target.track
            if is_own:
                is_known = frame.time_s - gallery.embedded_s < 0.4 * 1.3 ** len(gallery.embeddings)
                is_known &= hypothesis.reid_weight > 0.3
            elif is_confident:
                is_known = hypothesis.embedded_s > -math.inf
            else:
                is_known = hypothesis.reid_weight > 0.8 and frame.time_s - hypothesis.embedded_s < 1
            if is_known:
                known.append(self._tracks.predict_box(track, frame))
        return EmbeddingQuery(tuple(known), target.binding.body, 2 if is_confident else 3)
