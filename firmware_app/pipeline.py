"""One frame in, one decision out, with no I/O. The daemon, replay and the library all run this."""

from typing import NamedTuple

from firmware_app.camera.files import Frame
from firmware_app.control.actuator import Actuation, Actuator
from firmware_app.control.motors import MotorActuator
from firmware_app.estimation.lens import Rotation
from firmware_app.framing.bearing import Bearing, BearingEstimator
from firmware_app.framing.commands import QueuedCommand
from firmware_app.framing.execution import execute_motion, execute_selection
from firmware_app.framing.manager_factory import AnyTargetManager, create_target_manager
from firmware_app.framing.results import TrackingResult, TrackSummary
from firmware_app.framing.shot_planner import ShotPlanner
from firmware_app.geometry import IDENTITY_TRANSFORM, Box, ImageTransform
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S, PositionFeedback
from firmware_app.pipeline_config import PipelineConfig, create_actuator, create_planner


class Inputs(NamedTuple):
    """All that one step depends on, apart from detections, which arrive between steps."""

    frame: Frame
    now_s: float
    is_connected: bool = True
    feedback: PositionFeedback | None = None  # only if it is new since the previous frame
    commands: tuple[QueuedCommand, ...] = ()
    rotation: Rotation | None = None  # since the previous frame, of an externally driven camera
    # From the start of the previous step until its command was sent; None if it was dropped.
    send_latency_s: float | None = 0.0
    is_job_running: bool = False  # the latest `Actuation.job`
    is_previewing: bool = False  # a page is showing every object in view


class Decision(NamedTuple):
    """The result of one step. Boxes are in pixels of the tracked frame, not of the source."""

    tracking: TrackingResult
    actuation: Actuation
    crop: Box | None  # the part of this frame to output, if not all
    transform: ImageTransform  # the background's motion since the previous frame
    bearing: Bearing


class Pipeline:
    """Joins the target manager, the shot planner and the actuator."""

    def __init__(self, config: PipelineConfig, previous: "Pipeline | None" = None) -> None:
        """`previous` is the pipeline before a reload, whose actuator state may still hold."""
        self.config = config
        settings = config.settings
        self.actuator: Actuator = create_actuator(
            config, previous.config if previous else config, previous.actuator if previous else None
        )
        self.planner = create_planner(config, self.actuator)
        self._bearing_estimator = BearingEstimator()
        self._box: Box | None = None  # the subject in the latest frame
        box = settings.target.box and config.to_frame_box(Box(*settings.target.box))
        target = settings.target.model_copy(update={"box": box})
        identity = config.remembered or config.identity
        self.set_target_manager(
            create_target_manager(target, config.labels, settings.tracker.preset, identity=identity)
        )

    def step(self, inputs: Inputs) -> Decision:
        """Decide on one frame. Send the command, and then call `update_deferred`."""
        frame, now_s = inputs.frame, inputs.now_s
        actuator, manager, planner = self.actuator, self.target_manager, self.planner

        is_stale = now_s - frame.time_s >= COMMAND_TTL_S
        actuator.update_link(inputs.is_connected, is_stale, inputs.send_latency_s)
        for queued in inputs.commands:
            if queued.command.do == "auto":  # target.identity, if it is set, is the only candidate
                queued = queued._replace(identity=self.config.identity)
            execute_selection(queued, manager, frame, self.config.labels, self.config.to_frame_box)
            execute_motion(queued.command, planner, actuator, now_s)

        # Gimbal estimate: how the camera's own rotation has moved the image.
        rotation = actuator.estimate_rotation(frame, now_s, inputs.feedback, self._box)
        transform = self._compute_transform(rotation or inputs.rotation)

        # Correlation filter and association. The result may request a detector run.
        result = manager.process_frame(frame, transform, inputs.is_previewing)
        self._box = result.box if result.state in ("tracking", "recovering") else None
        subject_id = manager.subject_id

        # Framing, then control.
        if observation := actuator.get_observation(frame):
            setpoint = planner.plan_setpoint(result.state, result.objects, subject_id, *observation)
            actuator.apply_setpoint(setpoint, transform)
        actuation = actuator.actuate(frame, now_s, inputs.is_job_running)
        if actuation.calibration:
            self.config = self.config._replace(calibration=actuation.calibration)
            self.planner = ShotPlanner(self.config.settings.framing, planner.zone_map, actuator)

        bearing = self._bearing_estimator.update(frame.time_s, actuator.lens, self._box, subject_id)
        crop = actuator.crop.box if actuator.crop else None
        return Decision(result, actuation, crop, transform, bearing)

    def update_deferred(self, now_s: float) -> None:
        """The work of a step that its command need not wait for."""
        self.target_manager.update_deferred()
        self.actuator.update_deferred(now_s)

    def list_tracks(self) -> list[TrackSummary]:
        """Every object in the latest frame, in pixels of the source."""
        to_source = ImageTransform(scale=self.config.reduction).transform_box
        return [
            each._replace(box=to_source(each.box)) for each in self.target_manager.list_tracks()
        ]

    @property
    def motors(self) -> MotorActuator | None:
        return self.actuator if isinstance(self.actuator, MotorActuator) else None

    def set_target_manager(self, manager: AnyTargetManager) -> None:
        self.target_manager = manager
        manager.is_box_allowed = lambda box: self.planner.is_box_allowed(box)
        manager.is_box_excluded = lambda box: self.planner.is_box_excluded(box)

    def _compute_transform(self, rotation: Rotation | None) -> ImageTransform:
        """The image motion that `rotation` causes at the subject, or else at the centre."""
        if rotation is None:
            return IDENTITY_TRANSFORM
        lens = self.actuator.lens
        return lens.compute_transform((self._box or Box(0, 0, *lens[:2])).centre, rotation)
