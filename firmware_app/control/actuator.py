"""The interface through which the pipeline moves the view: by motors, by a crop or not at all."""

from typing import ClassVar, Literal, NamedTuple

from firmware_app.camera.files import Frame
from firmware_app.control.crop import CropController
from firmware_app.control.modes import Mode, ModeMachine, Setpoint
from firmware_app.control.settings import LossSettings, Preset
from firmware_app.estimation.calibration.calibrator import Job
from firmware_app.estimation.calibration.result import Calibration
from firmware_app.estimation.lens import Lens, Rotation
from firmware_app.estimation.relocalization.panorama import Panorama
from firmware_app.geometry import Box, Image, ImageTransform, Pair
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.protocol_session import PositionFeedback


class Actuation(NamedTuple):
    """What the caller must do after one frame."""

    command: Command | None = None  # None stops the gimbal
    needs_reinit: bool = False  # it has stopped responding, so resend its init sequence
    job: Job | None = None  # a long computation, to run in another thread
    calibration: Calibration | None = None  # one that has just been completed, to save


class ActuatorStatus(NamedTuple):
    """The actuator's part of the status."""

    activity: str | None = None
    pose_deg: Pair | None = None
    zoom: float | None = None
    has_zoom: bool = False
    is_pose_confident: bool | None = None
    limit: str | None = None  # pan, tilt or zoom, while that axis is at the end of its travel
    error_deg: Pair | None = None  # of the subject from its setpoint
    is_calibrated: bool = False
    calibration_progress: float | None = None  # from 0 to 1
    calibration_outcome: str | None = None  # done, failed or stopped
    calibration_error: str | None = None


class Actuator:
    """A fixed view, and the base class of those that move.

    For each frame the pipeline calls `update_link`, `estimate_rotation`, `apply_setpoint` (unless
    `get_observation` gives None), `actuate` and `update_deferred`, in that order.
    """

    kind: ClassVar[Literal["motors", "digital"] | None] = None

    def __init__(
        self, lens: Lens, crop: CropController | None, loss: LossSettings, is_paused: bool
    ) -> None:
        self._lens = lens
        self.crop = crop
        self.view = crop.box if crop else Box(0, 0, *lens[:2])  # the output when it is centred
        self.modes = ModeMachine(loss, is_paused)
        self.paused_view: Preset | None = None  # to persist; motors keep their position unaided

    @property
    def lens(self) -> Lens:
        return self._lens

    def update_link(self, is_connected: bool, is_stale: bool, latency_s: float | None) -> None:
        """`latency_s` is the previous command's, and None if that was never sent."""

    def estimate_rotation(
        self, frame: Frame, now_s: float, feedback: PositionFeedback | None, subject: Box | None
    ) -> Rotation | None:
        """The camera's rotation since the previous frame, if this actuator causes it."""
        return None

    def get_observation(self, frame: Frame) -> tuple[float, float] | None:
        """The time and zoom factor for which to plan a setpoint, or None if none is needed."""
        return None

    def apply_setpoint(self, setpoint: Setpoint, transform: ImageTransform) -> None:
        """`transform` is the background's motion since the previous frame."""

    def actuate(self, frame: Frame, now_s: float, is_job_running: bool) -> Actuation:
        return Actuation()

    def update_deferred(self, now_s: float) -> None:
        """Work that the command need not wait for."""

    def reset_subject(self) -> None:
        """Discard the motion history after a change of subject."""

    def set_paused(self, is_paused: bool, manual_goal: tuple[Mode, Preset] | None = None) -> None:
        self.modes.set_paused(is_paused, manual_goal)

    def start_calibration(self, now_s: float) -> None:
        """Start to identify the gimbal's model. Actuators without motors ignore it."""

    def abort_calibration(self, error: str | None) -> None:
        """End any running calibration. `error` is None if the operator stopped it."""

    def get_current_preset(self) -> Preset | None:
        """The present view, or None while it is not known."""
        return None

    def compute_direction_deg(self, point_px: Pair) -> Pair:
        """The pan and tilt that would centre `point_px` of the latest frame."""
        return self.lens.to_angles(point_px)

    def build_panorama(self, image: Image) -> Panorama | None:
        """`image` is the latest frame. It only reads, so another thread may call it."""
        return None

    def get_status(self) -> ActuatorStatus:
        return ActuatorStatus()

    def get_faults(self) -> dict[str, str | None]:
        return {}
