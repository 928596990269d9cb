"""The frame loop: feeds the pipeline from the devices, and the devices from the pipeline."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from firmware_app.association.identity import Identity
from firmware_app.camera.live import Capture, LiveCamera
from firmware_app.detection.worker import DetectorWorker
from firmware_app.estimation.relocalization.panorama import Panorama
from firmware_app.gimbal.link import GimbalLink
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S, PositionFeedback
from firmware_app.pipeline import Decision, Inputs, Pipeline
from firmware_app.pipeline_config import create_zone_map
from firmware_app.service.disk_writer import DiskWriter
from firmware_app.service.faults import EventFault, FaultRegistry
from firmware_app.service.pipeline_builder import PipelineBuilder
from firmware_app.service.runtime_state import RuntimeState
from firmware_app.service.state_logger import StateLogger
from firmware_app.settings import Settings
from firmware_app.status import Status, add_view_status, build_subject_status
from firmware_app.storage.identity_store import IdentityStore
from firmware_app.storage.state import OperatorState
from firmware_app.web.state_hub import StatusUpdate

log = logging.getLogger(__name__)
_CAMERA_TIMEOUT_S = 2.0
_FIRST_FRAME_TIMEOUT_S = 10.0
_VIEWER_TIMEOUT_S = 3.0
_POLL_TIMEOUT_S = 0.1
_STOP_DELIVERY_S = 0.1


class FrameLoop:
    """One set of settings and devices. What outlasts a reload is in `RuntimeState`."""

    def __init__(
        self,
        settings: Settings,
        runtime: RuntimeState,
        camera: LiveCamera,
        link: GimbalLink | None,
        worker: DetectorWorker | None,
        disk: DiskWriter,
    ) -> None:
        self._settings = settings
        self._runtime = runtime
        self._camera = camera
        self._link = link
        self._worker = worker
        self._disk = disk
        self.hub = runtime.hub
        self.builder = PipelineBuilder(settings, runtime, worker, disk)
        self.pipeline: Pipeline | None = None  # from this loop's first frame
        self._stored_operator = disk.load_operator()
        # With no operator interface, as in `calibrate`, nobody could release a remembered subject.
        has_operator = settings.web.enabled or settings.mqtt
        self._stored_subject = disk.load_subject() if has_operator and not runtime.disk else None
        # New for each loop, so that a reload logs the state and every remaining fault again.
        self._faults = FaultRegistry()
        self._state_logger = StateLogger()
        self._calibration_failure = EventFault()
        self._is_gimbal_held = False
        self._send_latency_s: float | None = 0.0
        self._job = threading.Thread()
        self._feedback: PositionFeedback | None = None
        self._frame_period_s = 1 / 30
        self._frame_time_s = time.monotonic()
        # Counted in timeouts and not by the clock, which also runs while this process does not.
        self._camera_silence_s = 0.0
        self.progress_s = self._frame_time_s

    def open(self) -> None:
        """Take over the runtime state, once any previous loop has ended."""
        runtime = self._runtime
        if runtime.disk:
            self._disk.adopt_unsaved(runtime.disk)
        else:
            runtime.saved_operator = self._stored_operator
        runtime.disk = self._disk
        runtime.subject_memory.connect_file(self._disk.subject.submit, self._stored_subject)
        hub = self.hub
        hub.identities = IdentityStore(self._settings.state_dir)
        hub.tracker_preset = self._settings.tracker.preset
        hub.has_target_identity = self.builder.identity is not None
        hub.labels = self.builder.labels
        hub.has_motors = self._link is not None
        zone_map = create_zone_map(self._settings, runtime.saved_operator.places)
        hub.zone_map = zone_map if self._settings.gimbal else None
        hub.on_pause = lambda: self._send_command(None)
        hub.get_panorama = self._build_panorama
        if self._worker:
            self._worker.on_result = self._camera.interrupt_read

    def close(self) -> None:
        """Save the state, once the last iteration has ended."""
        self._save_pending_pause()
        self._runtime.subject_memory.save_subject()
        if (pipeline := self._runtime.pipeline) and (motors := pipeline.motors):
            motors.calibration_error = None  # the next loop reports only this abort
            motors.abort_calibration("Calibration was interrupted. The previous one is kept.")
            self._disk.save_estimator(motors.estimator, time.monotonic(), is_final=True)

    @contextlib.contextmanager
    def hold_gimbal(self) -> Iterator[None]:
        """Keep the gimbal stopped, for another thread that is about to block the interpreter."""
        self._is_gimbal_held = True
        self._send_command(None)
        time.sleep(_STOP_DELIVERY_S)
        try:
            yield
        finally:
            self._is_gimbal_held = False

    def run_iteration(self, component_faults: dict[str, str | None]) -> None:
        """Process one frame or one timeout, and publish the status."""
        runtime = self._runtime
        start_s = time.monotonic()
        capture = self._wait_for_capture()
        now_s = time.monotonic()
        if capture:
            self._process_frame(capture, now_s)
        else:  # the link stops the gimbal by itself, and commands stay queued
            self._camera_silence_s += _POLL_TIMEOUT_S
            self._save_pending_pause()
        self.hub.serve_identity_requests(self._export_identity)
        end_s = time.monotonic()
        runtime.overload.record_step(end_s - min(now_s, start_s + _POLL_TIMEOUT_S), end_s)
        if motors := self.pipeline and self.pipeline.motors:
            if self._camera_silence_s > _CAMERA_TIMEOUT_S:
                motors.abort_calibration(
                    "The camera stopped during calibration. Check it, and try again."
                )
            if runtime.overload.is_saturated:
                motors.abort_calibration("The processor was overloaded during calibration.")
        self._faults.update(self._collect_faults(now_s) | component_faults, now_s)
        status = self._build_status(now_s)
        self._state_logger.log_change(status, now_s)
        self.hub.publish_status(StatusUpdate(status, capture or self.hub.latest.capture))
        self.progress_s = now_s

    def _wait_for_capture(self) -> Capture | None:
        """Detections are handled meanwhile, so that no command waits for them."""
        runtime = self._runtime
        deadline_s = time.monotonic() + _POLL_TIMEOUT_S
        while (remaining_s := deadline_s - time.monotonic()) > 0:
            capture = self._camera.read_capture(remaining_s)
            if self.pipeline and self._worker and runtime.unlogged_detections is None:
                runtime.unlogged_detections = self._worker.pop_result(self.pipeline.target_manager)
                self.pipeline.target_manager.handle_detections(runtime.unlogged_detections)
            if capture:
                return capture
        return None

    def _process_frame(self, capture: Capture, now_s: float) -> None:
        runtime = self._runtime
        interval_s = min(abs(capture.time_s - self._frame_time_s), 1)
        self._frame_period_s += 0.05 * (interval_s - self._frame_period_s)
        self._frame_time_s = capture.time_s
        self._camera_silence_s = 0.0
        runtime.frame_count += 1
        if self.pipeline is None or self.pipeline.config.size_px != capture.raw_image.size_px:
            self.pipeline = self.builder.build_pipeline(capture.raw_image)
        pipeline = self.pipeline

        inputs = self._disk.prepare_inputs(self._collect_inputs(capture, now_s))
        with self._worker.frame_lock if self._worker else contextlib.nullcontext():
            decision = pipeline.step(inputs)
            self._send_decision(pipeline, decision, now_s)
            status = build_subject_status(pipeline, decision)
            self._publish_event(status, capture.time_s)
        self._dispatch_requests(pipeline, decision)
        pipeline.update_deferred(now_s)
        self._save_state(pipeline, inputs, decision)
        runtime.status = add_view_status(status, pipeline, decision)

    def _collect_inputs(self, capture: Capture, now_s: float) -> Inputs:
        link = self._link
        previous_feedback = self._feedback
        self._feedback = link.feedback if link else None
        commands, expired_names = self.hub.dequeue_commands(now_s)
        for name in expired_names:
            log.warning("Command `%s` expired while there was no frame. Send it again.", name)
        return Inputs(
            capture.frame,
            now_s,
            link is not None and link.is_ready and not self._is_gimbal_held,
            self._feedback if self._feedback is not previous_feedback else None,
            commands,
            send_latency_s=self._send_latency_s,
            is_job_running=self._job.is_alive(),
            is_previewing=now_s - self.hub.objects_requested_s < _VIEWER_TIMEOUT_S,
        )

    def _send_decision(self, pipeline: Pipeline, decision: Decision, now_s: float) -> None:
        if not (self._link and (motors := pipeline.motors)):
            return
        latency_s = time.monotonic() - now_s
        # A late speed is dangerous, whereas a late position is still within the limits.
        has_expired = latency_s >= COMMAND_TTL_S and motors.estimator.is_speed_driven
        is_pause_queued = not motors.modes.is_paused and self.hub.pending_pause is True
        self._send_command(None if has_expired or is_pause_queued else decision.actuation.command)
        self._send_latency_s = None if has_expired else latency_s
        self._link.wait_for_write()

    def _send_command(self, command: Command | None) -> None:
        if self._link:
            self._link.send_command(None if self._is_gimbal_held else command)

    def _publish_event(self, status: Status, time_s: float) -> None:
        unix_s = round(time.time() - (time.monotonic() - time_s), 4)
        stamps = {"frame": self._runtime.frame_count, "time_s": time_s, "unix_s": unix_s}
        self.hub.subject_events.emit(stamps | status.serialize_subject())

    def _dispatch_requests(self, pipeline: Pipeline, decision: Decision) -> None:
        """Hand the decision's slow work to the other threads."""
        if job := decision.actuation.job:
            self._job = threading.Thread(target=job, name="fit", daemon=True)
            self._job.start()
        if self._link and decision.actuation.needs_reinit:
            self._link.request_init()
        if self._link and pipeline.motors and pipeline.motors.estimator.may_be_running:
            self._link.repeat_stop()
        if self._worker and decision.tracking.request:
            self._worker.submit_request(pipeline.target_manager, decision.tracking.request)

    def _save_state(self, pipeline: Pipeline, inputs: Inputs, decision: Decision) -> None:
        runtime = self._runtime
        actuator = pipeline.actuator
        self._disk.log_frame(runtime.unlogged_detections, inputs, decision)
        runtime.unlogged_detections = None
        runtime.subject_memory.observe_frame(pipeline.target_manager, inputs.commands, inputs.now_s)
        if pipeline.motors:
            self._disk.save_estimator(pipeline.motors.estimator, inputs.now_s)
        if calibration := decision.actuation.calibration:
            self.builder.calibrations.save(calibration, pipeline.config.size_px)
        if actuator.kind is None:
            return
        zone_map = pipeline.planner.zone_map
        is_paused, view = actuator.modes.is_paused, actuator.paused_view
        operator = OperatorState(paused=is_paused, places=zone_map.saved, paused_view=view)
        self._save_operator(operator)
        if inputs.commands:
            self.hub.zone_map = zone_map
            self.builder.box_fault = None

    def _save_pending_pause(self) -> None:
        """Without frames a pause stays queued, but it must still survive a restart."""
        if (is_paused := self.hub.pending_pause) is not None:
            operator = self._runtime.saved_operator
            self._save_operator(operator.model_copy(update={"paused": is_paused}))

    def _save_operator(self, operator: OperatorState) -> None:
        if operator != self._runtime.saved_operator:
            self._runtime.saved_operator = operator
            self._disk.operator.submit(operator)

    def _export_identity(self) -> Identity | None:
        pipeline = self._runtime.pipeline
        target = pipeline.target_manager.target if pipeline else None
        return target.export_identity() if target and target.has_been_held else None

    def _build_panorama(self) -> Panorama | None:
        pipeline = self.pipeline
        capture = self.hub.latest.capture
        if not (pipeline and capture):
            return None
        return pipeline.actuator.build_panorama(capture.frame.image)

    def _build_status(self, now_s: float) -> Status:
        runtime = self._runtime
        has_actuator = self._settings.gimbal is not None
        status = runtime.status._replace(
            is_paused=has_actuator and runtime.saved_operator.paused,
            awaited=runtime.subject_memory.awaited,
            frame_count=runtime.frame_count,
            fps=1 / max(self._frame_period_s, 1e-3),
            dropped_count=self._camera.dropped_count,
            detector_run_counts=self._worker.run_counts if self._worker else {},
            is_connected=self._link.is_ready if self._link else has_actuator,
            faults=self._faults.active,
            last_command=self.hub.last_command,
            clock_s=now_s,
        )
        return status.mark_blind() if "camera" in status.faults else status

    def _collect_faults(self, now_s: float) -> dict[str, str | None]:
        pipeline = self.pipeline
        # The status lists faults in this order, so that the camera's comes first.
        faults = dict[str, str | None].fromkeys(("camera", "head", "aim", "lens"))
        faults |= pipeline.actuator.get_faults() if pipeline else {}
        camera = faults["camera"] or self._camera.fault
        if self._camera_silence_s > (_CAMERA_TIMEOUT_S if pipeline else _FIRST_FRAME_TIMEOUT_S):
            camera = camera or "The camera has stopped sending. Check its cable and power."
        port = self._link.fault if self._link else None
        overload = self._runtime.overload.fault
        error = pipeline.motors.calibration_error if pipeline and pipeline.motors else None
        failure = self._calibration_failure.update(error, bool(camera or port or overload), now_s)
        return faults | {
            "aim": None if overload else faults["aim"],  # late frames break the odometry
            "processor": overload,
            "camera": camera,
            "port": port,
            "target": self.builder.box_fault,
            "room": self.hub.zone_map.fault if self.hub.zone_map else None,
            "detector": self._worker.fault if self._worker else None,
            "calibration": failure or self.builder.calibrations.fault,
            "operator": self._disk.operator.fault,
            "subject": self._disk.subject.fault,
            "disk": self._disk.fault or self._disk.estimator_fault,
        }
