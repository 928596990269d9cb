"""The digital head: an actuator that crops the shot from a fixed camera's image."""

import math

import numpy as np

from firmware_app.camera.files import Frame
from firmware_app.control.actuator import Actuator, ActuatorStatus
from firmware_app.control.crop import CropController
from firmware_app.control.modes import NUDGE_VIEWS_PER_S, Mode, Setpoint
from firmware_app.control.settings import LossSettings, Preset
from firmware_app.estimation.lens import Lens
from firmware_app.estimation.relocalization.panorama import Panorama, PanoramaTile
from firmware_app.geometry import IDENTITY_TRANSFORM, Box, Image, ImageTransform, Pair

_OPENING_S = 0.75  # the crop cuts straight to a subject that is acquired within this time
_REST_PX_PER_S = 0.1  # a slower crop counts as stationary
_ZOOM_TOLERANCE = 0.1  # fraction by which a shot may exceed max_enlargement unreported


class DigitalActuator(Actuator):
    """Moves a crop within the image."""

    kind = "digital"
    crop: CropController

    def __init__(
        self, lens: Lens, crop: CropController, loss: LossSettings, is_paused: bool
    ) -> None:
        # The whole scene is always in the image, so there is nothing to search.
        loss = loss.model_copy(update={"searches": 0, "search_s": 0})
        super().__init__(lens, crop, loss, is_paused)
        self._opening_s = _OPENING_S
        self._error_deg: Pair | None = None
        self._was_moving = False

    def continue_from(self, box: Box) -> None:
        """After a reload: start at the previous crop, with no opening cut."""
        self.crop.set_box(box)
        self._opening_s = 0.0

    def get_current_preset(self) -> Preset:
        box = self.crop.box
        zoom = self.crop.max_height_px / box.h
        return Preset.from_pose(*self.compute_direction_deg(box.centre), zoom)

    def build_panorama(self, image: Image) -> Panorama:
        return Panorama([PanoramaTile(image, self.lens, (0, 0))], 0, np.eye(2, 3), margin_fovs=0)

    def get_status(self) -> ActuatorStatus:
        view = self.get_current_preset()
        shot = self.modes.setpoint.shot
        height_px = shot.height_px if shot and self.modes.mode is Mode.FOLLOW else None
        # output.max_enlargement can keep the crop wider than the requested shot.
        is_limited = height_px and height_px < (1 - _ZOOM_TOLERANCE) * self.crop.min_height_px
        return ActuatorStatus(
            activity=self.modes.mode.value,
            pose_deg=(view.pan_deg, view.tilt_deg),
            zoom=view.zoom or 1,
            has_zoom=True,
            is_pose_confident=True,
            limit="zoom" if is_limited else None,
            error_deg=self._error_deg,
            is_calibrated=True,
        )

    def restore_view(self, view: Preset) -> None:
        """Cut to the `paused_view` that was saved before a restart."""
        centre_px, height_px = self._locate_view(view)
        self.crop.set_box(Box.from_centre(centre_px, (height_px, height_px)))
        self.paused_view = view

    def _locate_view(self, view: Preset) -> tuple[Pair, float]:
        """The centre and height of its crop, in pixels."""
        centre_px = self.lens.to_point((view.pan_deg, view.tilt_deg))
        return centre_px, self.crop.max_height_px / (view.zoom or 1)

    def reset_subject(self) -> None:
        self.crop.reset_goals()

    def get_observation(self, frame: Frame) -> tuple[float, float]:
        return frame.time_s, 1

    def apply_setpoint(
        self, setpoint: Setpoint, transform: ImageTransform = IDENTITY_TRANSFORM
    ) -> None:
        crop = self.crop
        modes = self.modes
        previous_box = crop.box
        shot = setpoint.shot
        dt_s = setpoint.dt_s
        self._opening_s -= dt_s
        modes.update_setpoint(setpoint)
        modes.update_mode(setpoint.time_s)
        if modes.mode is Mode.NUDGE:
            crop.apply_velocity(*modes.nudge[:3], NUDGE_VIEWS_PER_S, dt_s)
        elif shot and modes.mode is Mode.FOLLOW:
            if self._opening_s > 0:
                crop.cut_to_shot(shot)
            self._opening_s = 0
            crop.follow_shot(shot, dt_s)
        elif modes.goal:
            crop.approach_goal(*self._locate_view(modes.goal), dt_s)
        else:
            crop.apply_velocity(0, 0, 0, 0, dt_s)
        self._error_deg = shot and shot.compute_error_deg(self.lens, crop.box)
        self._update_paused_view(modes.goal, math.dist(previous_box, crop.box) / dt_s)

    def _update_paused_view(self, goal: Preset | None, speed_px_s: float) -> None:
        """Each change is a disk write, so a moving crop is recorded only once it has stopped."""
        is_moving = speed_px_s > _REST_PX_PER_S
        if not self.modes.is_paused:
            self.paused_view = None
        elif goal or self.paused_view is None or (self._was_moving and not is_moving):
            self.paused_view = goal or self.get_current_preset()
        self._was_moving = is_moving
