"""Builds the pipeline at the first frame after a start, a reload or a change of frame size."""

import logging

from firmware_app.camera.raw_image import RawImage, compute_downscale_factor
from firmware_app.detection.worker import DetectorWorker
from firmware_app.errors import FollowcamError
from firmware_app.framing.manager_factory import check_identity_supported
from firmware_app.pipeline import Pipeline
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.service.calibration_store import CalibrationStore
from firmware_app.service.disk_writer import DiskWriter
from firmware_app.service.run_log import InheritedState
from firmware_app.service.runtime_state import RuntimeState
from firmware_app.service.subject_memory import compute_settings_digest
from firmware_app.settings import Settings
from firmware_app.status import round_values
from firmware_app.storage.identity_file import load_target_identity
from firmware_app.tracking.validation import check_box

log = logging.getLogger(__name__)


class PipelineBuilder:
    """Carries the gimbal estimate and the subject over from the previous pipeline where valid."""

    def __init__(
        self,
        settings: Settings,
        runtime: RuntimeState,
        worker: DetectorWorker | None,
        disk: DiskWriter,
    ) -> None:
        """Raises if target.identity is invalid, or a new target.box does not fit the frames."""
        self._settings = settings
        self._runtime = runtime
        self._worker = worker
        self._disk = disk
        self.labels = tuple(worker.detector.labels) if worker else ()
        self.calibrations = CalibrationStore(settings, disk.calibration)
        self.box_fault: str | None = None
        # Its path may contain a person's name, so the logged errors omit it.
        self.identity = load_target_identity(settings.target, "target.identity")
        check_identity_supported(settings.tracker.preset, self.identity)
        self._settings_digest = compute_settings_digest(settings, self.identity)
        capture = runtime.hub.latest.capture
        box = settings.target.box
        previous = runtime.pipeline.config.settings if runtime.pipeline else None
        has_same_camera = previous and previous.effective_camera == settings.effective_camera
        if capture and has_same_camera and box and box != runtime.used_box:
            check_box(box, capture.raw_image.planes[0])

    def build_pipeline(self, image: RawImage) -> Pipeline:
        """Replace `RuntimeState.pipeline`, and record the new one's config in the run log."""
        runtime = self._runtime
        previous = runtime.pipeline
        motors = previous.motors if previous else None
        size_px = image.size_px
        if previous is None or previous.config.size_px != size_px:
            log.info("The frame size is %dx%d.", *size_px)
        is_box_new = self._settings.target.box != runtime.used_box
        runtime.used_box = self._settings.target.box
        operator = runtime.saved_operator
        memory, digest = runtime.subject_memory, self._settings_digest
        keeps_subject = (
            previous is not None
            and not is_box_new
            and memory.matches_settings(digest)
            and self._has_same_target(previous.config, size_px)
        )
        remembered = None if keeps_subject else memory.hand_over_subject(digest)
        config = PipelineConfig(
            self._drop_unusable_box(image, is_box_new and not remembered),
            size_px,
            self.labels,
            self.calibrations.load(size_px),
            operator.paused,
            operator.places,
            motors.estimator.persistent_state if motors else self._disk.estimator_state,
            compute_downscale_factor(size_px),
            operator.paused_view,
            self.identity,
            remembered,
        )
        pipeline = Pipeline(config, previous)
        keeps_estimator = False
        if motors and pipeline.motors:
            motors.abort_calibration("The frame size changed during calibration. Try again.")
            pipeline.motors.calibration_error = motors.calibration_error
            keeps_estimator = pipeline.motors.estimator is motors.estimator
        if previous and keeps_subject:
            pipeline.set_target_manager(previous.target_manager)
        box = runtime.status.box if runtime.status.state == "tracking" else None
        has_identity = bool(self.identity or remembered)
        inherited = InheritedState(
            keeps_estimator, keeps_subject, round_values(box, 1), has_identity
        )
        self._disk.log_header(config, inherited)
        runtime.pipeline = pipeline
        runtime.pipeline_detector = self._worker
        return pipeline

    def _has_same_target(self, previous: PipelineConfig, size_px: tuple[int, int]) -> bool:
        old, new = previous.settings, self._settings
        target = old.target.model_copy(update={"box": new.target.box})
        has_same_detector = self._worker is self._runtime.pipeline_detector
        has_same_frames = (old.camera, previous.size_px) == (new.camera, size_px)
        has_same_rules = (old.tracker, target) == (new.tracker, new.target)
        return has_same_detector and has_same_frames and has_same_rules

    def _drop_unusable_box(self, image: RawImage, is_box_new: bool) -> Settings:
        """target.box is for one frame only, and in a later one would hold something else."""
        settings = self._settings
        try:
            if settings.target.box and is_box_new:
                check_box(settings.target.box, image.planes[0])
                return settings
        except FollowcamError as error:
            self.box_fault = f"target.box is not used. {error}"
        target = settings.target.model_copy(update={"box": None})
        return settings.model_copy(update={"target": target})
