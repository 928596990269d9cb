"""Stubs of `TargetManager`, for testing framing and control in isolation from tracking."""

from collections.abc import Callable

import numpy as np

from firmware_app.framing.results import TrackedObjects, TrackingResult
from firmware_app.geometry import Box, Image, Pair
from firmware_app.simulation.rig import Exposure
from testing.closed_loop import ClosedLoopSimulation

_NOISE_WIDTH_FRACTION = 0.002


class StubFollower:
    """Reports `box` as the tracked box, or the state "recovering" if it is None."""

    reason = ""
    label: str | None = "person"
    subject_id = 1
    box: Box | None = None

    def process_frame(self, *_: object) -> TrackingResult:
        if self.box is None:
            return TrackingResult("recovering")
        return TrackingResult(
            "tracking", self.box, objects=TrackedObjects(self.box, self.box, self.label)
        )

    def handle_detections(self, detections: object) -> None:
        pass

    def update_deferred(self) -> None:
        pass

    def list_tracks(self) -> list:
        return []


class ScriptedFollower(StubFollower):
    """Reports a noisy box at `get_direction(time_s)`, which is None during an occlusion."""

    label = None
    subject_id = 0

    def __init__(
        self,
        simulation: ClosedLoopSimulation,
        get_direction: Callable[[float], Pair | None],
        rng: np.random.Generator,
    ) -> None:
        self._rig = simulation.driver.rig
        self._get_direction = get_direction
        self._rng = rng
        render_exposure = self._rig.render_exposure

        def record_exposure(exposure: Exposure) -> Image:
            self._exposure = exposure
            return render_exposure(exposure)

        self._rig.render_exposure = record_exposure  # type: ignore[method-assign]

    def process_frame(self, *_: object) -> TrackingResult:
        view = self._exposure.view
        time_s = self._rig.to_scene_time_s(self._exposure.capture_s)
        box = self._rig.scene.get_subject_box(view, time_s)
        direction_deg = self._get_direction(time_s)
        self.box = None
        if box and direction_deg and (centre := view.project(direction_deg)):
            x, y = centre + self._rng.normal(0, _NOISE_WIDTH_FRACTION * view.size_px[0], 2)
            self.box = Box.from_centre((x, y), box.size)
        return super().process_frame()
