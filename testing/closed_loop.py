"""The whole pipeline in closed loop with a rig, on a simulated clock."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from firmware_app.camera.files import Frame
from firmware_app.control.motors import MotorActuator
from firmware_app.detection.detector import Detector
from firmware_app.estimation.calibration.result import Calibration
from firmware_app.evaluation.offline import SBC_DETECTOR_LATENCY_S, InlineDetector
from firmware_app.framing.commands import QueuedCommand
from firmware_app.geometry import Box, Image, Pair
from firmware_app.gimbal.protocol_session import PositionFeedback
from firmware_app.pipeline import Decision, Inputs, Pipeline
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.settings import Settings
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.rig import Exposure


class SimulationStep(NamedTuple):
    """One frame, with the pipeline's decision and the ground truth."""

    time_s: float  # of the scene
    image: Image
    decision: Decision
    view_deg: Pair  # ground truth, hidden from the pipeline
    error_deg: float | None
    subject: Box | None  # its ground-truth box in `image`
    exposure: Exposure


class ClosedLoopSimulation:
    """Takes the place of the daemon's frame loop, with an inline detector."""

    def __init__(
        self,
        driver: SimulationDriver,
        calibration: Calibration | None = None,
        detector: Detector | None = None,
        **sections: Any,
    ) -> None:
        """`sections` are settings. The default `target` is the subject's ground-truth box."""
        self.driver = driver
        rig = driver.rig
        rig.scene_start_s = driver.now_s + rig.spec.camera_delay_s
        self._detector = InlineDetector(detector, SBC_DETECTOR_LATENCY_S)
        self.commands = list[QueuedCommand]()
        self.connected = True  # False simulates an unplugged gimbal
        self._feedback: PositionFeedback | None = None
        defaults = {
            "camera": {"hfov_deg": rig.spec.hfov_deg},
            "target": {"box": rig.scene.get_subject_box(rig.view, 0)},
            "gimbal": driver.gimbal,
        }
        settings = Settings.model_validate(defaults | sections)
        self.pipeline = Pipeline(
            PipelineConfig(settings, rig.spec.size_px, self._detector.labels, calibration)
        )

    @property
    def motors(self) -> MotorActuator:
        assert self.pipeline.motors
        return self.pipeline.motors

    def restart(self, **sections: Any) -> None:
        """Rebuild the pipeline from its persistent state only. The target must be reselected."""
        config = self.pipeline.config
        changes = Settings.model_validate({"target": {}} | sections)
        update = {name: getattr(changes, name) for name in changes.model_fields_set}
        settings = config.settings.model_copy(update=update)
        state = self.motors.estimator.persistent_state
        self.pipeline = Pipeline(config._replace(settings=settings, persistent_state=state))

    def run(self, duration_s: float) -> Iterator[SimulationStep]:
        driver = self.driver
        rig = self.driver.rig
        for exposure in driver.iter_exposures(duration_s):
            frame = Frame(rig.render_exposure(exposure), driver.now_s)
            feedback = driver.session.feedback
            new_feedback = feedback if feedback is not self._feedback else None
            self._feedback = feedback
            commands = tuple(self.commands)
            self.commands = []
            connected = self.connected and driver.session.is_ready(driver.now_s)
            self.pipeline.target_manager.handle_detections(
                self._detector.poll_detections(driver.now_s)
            )
            inputs = Inputs(frame, driver.now_s, connected, new_feedback, commands)
            decision = self.pipeline.step(inputs)
            driver.send_command(decision.actuation.command)
            if decision.actuation.needs_reinit:
                driver.session.schedule_init(driver.now_s)
            if self.pipeline.motors and self.motors.estimator.may_be_running:
                driver.session.repeat_stop()
            self._detector.submit_request(decision.tracking, inputs.now_s)
            self.pipeline.update_deferred(inputs.now_s)
            yield SimulationStep(
                rig.to_scene_time_s(driver.now_s),
                frame.image,
                decision,
                rig.mechanics.view_deg,
                rig.error_deg,
                rig.get_subject_box(exposure),
                exposure,
            )
