"""The public `Tracker`: a track with detector-free re-detection."""

from collections.abc import Iterable

from firmware_app.errors import FollowcamError
from firmware_app.geometry import Box, Image
from firmware_app.tracking.drift import DriftResult
from firmware_app.tracking.presets import TrackerPreset, find_preset
from firmware_app.tracking.redetector import Redetector
from firmware_app.tracking.track import NOMINAL_FRAME_S, Track
from firmware_app.tracking.validation import check_box, check_frame


class Tracker:
    """The correlation filter alone, with the interface of OpenCV's trackers.

    It recovers by moving to any re-detection that scores well above the current box. The daemon
    has its own recovery policy.
    """

    def __init__(self, preset: str | TrackerPreset = "default") -> None:
        self._preset = find_preset(preset) if isinstance(preset, str) else preset
        self._track: Track | None = None

    def init(self, frame: Image, box: Iterable[float]) -> None:
        """Start tracking the box x, y, w, h. Raises ValueError if `frame` or `box` is invalid."""
        frame = check_frame(frame)
        self._track = Track(self._preset, frame, check_box(box, frame), 0.0)
        self._last_confident_box = self._track.box
        self._redetector = Redetector()
        self._time_s = 0.0

    def update(self, frame: Image, time_s: float | None = None) -> tuple[bool, Box]:
        """Return whether the drift test passes, and the estimated box in either case.

        `time_s` is the time since `init`'s frame. Without it, 30 fps is assumed.
        """
        if self._track is None:
            raise FollowcamError("Call init(frame, box) before update(frame).")
        track = self._track
        frame = check_frame(frame)
        self._time_s = self._time_s + NOMINAL_FRAME_S if time_s is None else time_s
        track.locate_target(frame, self._time_s)
        config = self._preset.long_term
        if config is None or track.similarity >= config.search_threshold:
            self._last_confident_box = track.box
            self._redetector = Redetector()
        else:
            candidate = self._redetector.find_candidate(track, frame, self._last_confident_box)
            if candidate and track.is_outscored(candidate.similarity):
                track.reset_position(candidate.box, self._time_s - NOMINAL_FRAME_S)
                track.locate_target(frame, self._time_s)
        track.update_model(update_long_term=track.drift_result.ok or track.is_continuous)
        return track.drift_result.ok, track.box

    @property
    def reading(self) -> DriftResult:
        """The last frame's peak, APCE and confidence."""
        if self._track is None:
            return DriftResult(ok=False, peak=0.0, confidence=0.0)
        return self._track.drift_result
