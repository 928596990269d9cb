"""Saves state and run logs in its own thread, so that a slow disk drops no frames."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import BinaryIO, Generic

from firmware_app.camera.files import Frame
from firmware_app.detection.decode import Detection
from firmware_app.errors import FollowcamError
from firmware_app.estimation.calibration.result import Calibration
from firmware_app.estimation.gimbal_estimator import GimbalEstimator
from firmware_app.estimation.persistent_state import LastPose, PersistentState
from firmware_app.images import from_jpeg, to_jpeg
from firmware_app.pipeline import Decision, Inputs
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.service.run_log import InheritedState, encode_frame, encode_header
from firmware_app.settings import Settings
from firmware_app.storage.estimator_store import EstimatorStore
from firmware_app.storage.identity_store import RememberedSubject, SubjectFile
from firmware_app.storage.recordings import Recordings, describe_write_error
from firmware_app.storage.state import Model, OperatorState, StateDir, StoredFile

log = logging.getLogger(__name__)
_MAX_QUEUED_JOBS = 300
_POSE_SAVE_INTERVAL_S = 0.1
_MAP_SAVE_INTERVAL_S = 10.0


class DeferredWrite(Generic[Model]):
    """A file's latest value, whose write the disk thread retries until it succeeds."""

    def __init__(
        self,
        file: StoredFile[Model],
        description: str,
        enqueue: Callable[[Callable[[], None]], None],
    ) -> None:
        """`description` names what is lost if the write never succeeds."""
        self.file = file
        self._description = description
        self._enqueue = enqueue
        self._latest: Model | None = None
        self._written: Model | None = None
        self.fault: str | None = None

    @property
    def unsaved(self) -> Model | None:
        return None if self._latest is self._written else self._latest

    def submit(self, value: Model | None) -> None:
        self._latest = value or self._latest
        self._enqueue(self.flush)

    def flush(self) -> None:
        if (value := self.unsaved) is None:
            return
        try:
            self.file.write(value)
        except (OSError, FollowcamError) as error:
            cause = f"{self.file.path}: {error.strerror}." if isinstance(error, OSError) else error
            self.fault = f"Cannot save {self._description}, which a restart would lose. {cause}"
        else:
            self.fault = None
            self._written = value


class DiskWriter:
    """Queues writes of the operator state, subject, calibration, estimator state and run log."""

    def __init__(self, settings: Settings, recordings: Recordings) -> None:
        self._is_log_enabled = settings.record.run_log
        self._state_dir = StateDir(settings.state_dir)
        self._recordings = recordings
        self._log_name = ""
        self._log: BinaryIO | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="disk", daemon=True)
        self._is_logging = False
        self._jpeg = b""
        self.operator = DeferredWrite(
            self._state_dir.operator, "the pause, presets and zones", self._jobs.put
        )
        self.calibration = DeferredWrite(
            StoredFile(self._state_dir.calibration, Calibration), "the calibration", self._jobs.put
        )
        self.subject = DeferredWrite(SubjectFile(settings.state_dir), "the subject", self._jobs.put)
        self._estimator_store = EstimatorStore(settings.state_dir)
        self.estimator_state = self._estimator_store.load()  # as last saved
        self._pose = LastPose()
        self._revision = object()
        self._pose_checked_s = -math.inf
        self._map_saved_s = -math.inf
        self.fault: str | None = None
        self.estimator_fault: str | None = None

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join(timeout=3)

    def load_operator(self) -> OperatorState:
        try:
            return self.operator.file.read() or OperatorState()
        except FollowcamError as error:
            self.operator.fault = f"{error} The head starts paused, with no saved presets or zones."
            return OperatorState(paused=True)  # the file may hold a pause, so do not move

    def load_subject(self) -> RememberedSubject | None:
        try:
            return self.subject.file.read()
        except FollowcamError as error:
            log.warning("The remembered subject is not used. %s", error)
            return None

    def adopt_unsaved(self, previous: "DiskWriter") -> None:
        """After a reload, queue the values that `previous` has not written."""
        self.operator.submit(previous.operator.unsaved)
        self.calibration.submit(previous.calibration.unsaved)
        self.subject.submit(previous.subject.unsaved)

    def save_estimator(
        self, estimator: GimbalEstimator, now_s: float, is_final: bool = False
    ) -> None:
        """Save the pose often, in case of a crash, and the keyframe map when it has changed."""
        revision = estimator, estimator.revision
        is_map_due = now_s - self._map_saved_s > _MAP_SAVE_INTERVAL_S
        if is_final or (is_map_due and revision != self._revision):
            self._revision = revision
            self._map_saved_s = now_s
            self.estimator_state = estimator.persistent_state
            self._jobs.put(partial(self._save_state, self.estimator_state))
        elif now_s - self._pose_checked_s > _POSE_SAVE_INTERVAL_S:
            pose = estimator.last_pose
            self._pose_checked_s = now_s
            if pose.has_moved_from(self._pose):
                self._pose = pose
                self._jobs.put(partial(self._save_pose, pose))

    def _save_pose(self, pose: LastPose) -> None:
        with contextlib.suppress(OSError, FollowcamError):  # the next full save reports it
            self._estimator_store.save_pose(pose)

    def _save_state(self, state: PersistentState) -> None:
        try:
            self._estimator_store.save(state)
            self.estimator_fault = None
        except (OSError, FollowcamError) as error:
            self.estimator_fault = describe_write_error(error, self._state_dir.path)
            self._revision = object()

    def log_header(self, config: PipelineConfig, inherited: InheritedState) -> None:
        """Start a run log if it is enabled. After a reload, append the header to the open one."""
        if self._is_log_enabled and not self._is_logging:
            self._jobs.put(self._begin_log)
        self._is_logging = self._is_log_enabled
        if self._is_logging:
            self._jobs.put(lambda: self._append_record(encode_header(config, inherited)))

    def prepare_inputs(self, inputs: Inputs) -> Inputs:
        """While logging, replace the frame by its decoded JPEG, so that a replay is exact."""
        if not self._is_logging:
            return inputs
        self._jpeg = to_jpeg(inputs.frame.image, quality=90)
        return inputs._replace(frame=Frame(from_jpeg(self._jpeg), inputs.frame.time_s))

    def log_frame(
        self, detections: list[Detection] | None, inputs: Inputs, decision: Decision
    ) -> None:
        if self._is_logging and self._jobs.qsize() > _MAX_QUEUED_JOBS:
            self._is_logging = False
            self._jobs.put(self._end_log)
            self.fault = "The disk is too slow for the run log, which has ended. Use a faster one."
        if self._is_logging:
            record = encode_frame(self._jpeg, detections, inputs, decision)
            self._jobs.put(partial(self._append_record, record))

    def _begin_log(self) -> None:
        self._recordings.enforce_quota()
        self._log_name = self._recordings.begin_recording()
        self._log = self._recordings.create_file(self._log_name, "run")
        self.fault = None

    def _append_record(self, record: bytes) -> None:
        if self._log:
            self._log.write(record)

    def _enforce_log_quota(self) -> None:
        if self._log:
            self._recordings.enforce_quota()
        if self._log and self._log.tell() > self._recordings.quota_mb * 1e6 / 2:
            raise FollowcamError(
                "The run log has ended, at half of record.quota_mb. "
                "Restart or reload to begin another."
            )

    def _end_log(self) -> None:
        if self._log:
            self._log.close()
        if self._log_name:
            self._recordings.end_recording(self._log_name)
        self._log = None
        self._log_name = ""

    def _run(self) -> None:
        maintained_s = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                if (job := self._jobs.get(timeout=1)) is None:
                    break
                self._run_job(job)
            if (now_s := time.monotonic()) - maintained_s >= 1:
                self.operator.flush()  # retries a failed write
                self.calibration.flush()
                self.subject.flush()
                self._run_job(self._enforce_log_quota)
                maintained_s = now_s
        self._end_log()

    def _run_job(self, job: Callable[[], None]) -> None:
        try:
            job()
        except (OSError, FollowcamError) as error:
            self.fault = describe_write_error(error, self._state_dir.path)
            self._is_logging = False
            self._end_log()
