"""The sequence after the subject is lost: coast, hold, search outward, go home."""

import math
from typing import Literal, NamedTuple

from firmware_app.control.settings import LossSettings, Preset
from firmware_app.geometry import Pair, clamp
from firmware_app.gimbal.protocol import wrap_angle_deg

_INITIAL_BACKOFF_S = 20.0  # between searches; it doubles each time
_STRIDE_FOVS = 0.7  # so that a subject on the edge of one view is fully inside the next
_MAX_EXIT_OFFSET_FOVS = 0.35  # from the centre, so that a whole person fits at the exit


class RecoveryStep(NamedTuple):
    """The current phase, and during a search its waypoint."""

    phase: Literal["coast", "hold", "search", "home"]
    goal: Preset | None = None


class SubjectExit(NamedTuple):
    """The pose that centres where the subject was last seen, and the deadline for watching it."""

    direction_deg: Pair
    until_s: float

    def shift_preset(self, preset: Preset, fovs_deg: Pair, is_endless: bool) -> Preset:
        """The pose nearest to `preset` from which a view of `fovs_deg` contains the exit."""
        pan_deg, tilt_deg = self.direction_deg
        if is_endless:
            pan_deg = preset.pan_deg + wrap_angle_deg(pan_deg - preset.pan_deg)
        max_pan_deg, max_tilt_deg = (_MAX_EXIT_OFFSET_FOVS * deg for deg in fovs_deg)
        return Preset.from_pose(
            clamp(preset.pan_deg, pan_deg - max_pan_deg, pan_deg + max_pan_deg),
            clamp(preset.tilt_deg, tilt_deg - max_tilt_deg, tilt_deg + max_tilt_deg),
            preset.zoom,
        )


class ScanPattern:
    """Pan waypoints on alternate sides of `start_deg`, with a dwell of `pause_s` at each."""

    def __init__(
        self, start_deg: Pair, heading: float, fov_deg: float, limits_deg: Pair, pause_s: float
    ) -> None:
        stride_deg = math.copysign(_STRIDE_FOVS * fov_deg, heading)
        count = math.ceil(180 / abs(stride_deg))
        # The first two waypoints are both in the direction of `heading`'s sign.
        strides = sorted(range(-count, count + 1), key=lambda n: abs(n - 0.8) if n else 1.9)
        pans = dict.fromkeys(clamp(start_deg[0] + n * stride_deg, *limits_deg) for n in strides)
        self._waypoints = [Preset.from_pose(pan, start_deg[1]) for pan in pans]
        self._pause_s = pause_s
        self.reset()

    def reset(self) -> None:
        self._visited_count = 0
        self._last_moving_s = math.inf

    @property
    def is_complete(self) -> bool:
        return self._visited_count >= len(self._waypoints)

    def update_goal(self, now_s: float, is_moving: bool) -> Preset:
        """The current waypoint, which advances once the gimbal has rested for `pause_s`."""
        if is_moving or now_s < self._last_moving_s:
            self._last_moving_s = now_s
        elif now_s - self._last_moving_s > self._pause_s:
            self._visited_count += 1
            self._last_moving_s = now_s
        return self._waypoints[self._visited_count % len(self._waypoints)]


class LossRecovery:
    """Times the phases after one loss, and repeats the search with exponential backoff."""

    def __init__(self, settings: LossSettings, lost_s: float, scan: ScanPattern | None) -> None:
        self._settings = settings
        self.lost_s = lost_s
        self._scan = scan if settings.searches else None
        self._search_index = 0
        self._search_start_s = lost_s + settings.coast_s + settings.hold_s

    def update(self, now_s: float, is_moving: bool) -> RecoveryStep:
        settings = self._settings
        scan = self._scan
        if now_s < self.lost_s + settings.coast_s:
            return RecoveryStep("coast")
        has_timed_out = now_s > self._search_start_s + settings.search_s
        if scan and has_timed_out and self._search_index + 1 < settings.searches:
            self._search_start_s = now_s + _INITIAL_BACKOFF_S * 2**self._search_index
            self._search_index += 1
            scan.reset()
        if self._search_start_s <= now_s <= self._search_start_s + settings.search_s:
            goal = scan.update_goal(now_s, is_moving) if scan else None
            return RecoveryStep("search" if goal else "hold", goal)
        if settings.go_home and (self._search_index or now_s > self._search_start_s):
            return RecoveryStep("home")
        return RecoveryStep("hold")
