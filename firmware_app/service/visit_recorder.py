"""Writes visits and video in its own thread, so that a slow or full disk drops no frames."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable
from datetime import datetime, timezone
from functools import partial
from typing import TYPE_CHECKING

from firmware_app.camera.packets import Packet
from firmware_app.camera.raw_image import RawImage
from firmware_app.errors import FollowcamError
from firmware_app.files import save_private_file
from firmware_app.framing.visits import SubjectObservation, Visit, VisitEventKind, VisitSegmenter
from firmware_app.geometry import Box
from firmware_app.images import encode_thumbnail
from firmware_app.settings import Settings
from firmware_app.storage.recordings import Recordings, describe_write_error
from firmware_app.storage.visits import VisitRecord
from firmware_app.web.state_hub import StateHub, StatusUpdate, VisitEvent

if TYPE_CHECKING:
    from firmware_app.media.recorder import VideoRecorder

_MAX_QUEUED_JOBS = 2000  # about 20 s of packets
_RETRY_S = 5.0
_SAVE_INTERVAL_S = 10.0
_SLOW_DISK_FAULT = "The disk is too slow, so a part of the recording is missing. Use a faster one."
_OVERLOAD_FAULT = (
    "The processor is overloaded, so a part of the recording is missing. "
    "Lower output.size or camera.fps."
)
_BLOCKED_JOB_S = 1.0  # a slow disk blocks single jobs; an overloaded processor slows all a little
_BACKLOG_S = 30.0


class VisitRecorder:
    """Saves each visit's record, thumbnail and clip, and publishes its start and end events."""

    def __init__(self, settings: Settings, recordings: Recordings, hub: StateHub) -> None:
        self._state_directory = settings.state_dir
        self._recordings = recordings
        self._hub = hub
        self._recorder: VideoRecorder | None = None
        if settings.record.video != "off":
            from firmware_app.media import recorder  # slow to import

            audio_codec = settings.output.active_audio_codec
            self._recorder = recorder.VideoRecorder(recordings, settings.record, audio_codec)
        self._visits = VisitSegmenter()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        # The current visit.
        self._visit_name = ""
        self._jpeg = b""
        self._record = VisitRecord(start=datetime.now(timezone.utc))
        self._saved_s = -math.inf
        self._failed_s = -math.inf
        self._is_skipping = False
        self._job_start_s = math.inf
        self._blocked_s = -math.inf  # when the last job longer than _BLOCKED_JOB_S ended
        self._latency_s = 0.0  # from capture to write, of the last video packet
        self.fault: str | None = None

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        for event, visit in self._visits.end_visit():
            self._jobs.put(partial(self._publish_event, event, visit))
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join(timeout=2)

    def handle_status(self, update: StatusUpdate, now_s: float) -> None:
        """Segment visits, in the loop's thread. `update.capture` is None without a new frame."""
        status = update.status
        capture = update.capture
        observation = None
        if capture and status.state == "tracking" and status.box:
            subject = status.subject_id, status.label, status.box, status.confidence
            observation = SubjectObservation(*subject, capture.raw_image.bounds)
            now_s = capture.time_s
        for event, visit in self._visits.update(now_s, observation):
            if event != "end" and capture and observation:
                self._jobs.put(partial(self._capture_thumbnail, capture.raw_image, observation.box))
            self._jobs.put(partial(self._publish_event, event, visit))

    def record_packet(self, packet: Packet) -> None:
        """Queue `packet`, in any thread. After an overflow, skip to the next video keyframe."""
        if self._jobs.qsize() > _MAX_QUEUED_JOBS:
            self._is_skipping = True
            now_s = time.monotonic()
            is_blocked = now_s - self._job_start_s > _BLOCKED_JOB_S
            was_blocked = now_s - self._blocked_s < _BACKLOG_S
            self.fault = _SLOW_DISK_FAULT if is_blocked or was_blocked else _OVERLOAD_FAULT
            self._failed_s = now_s
        elif packet.kind == "key" or not self._is_skipping:
            self._is_skipping = False
            self._jobs.put(partial(self._write_packet, packet, self._visits.current))

    def _run(self) -> None:
        maintained_s = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                if (job := self._jobs.get(timeout=1)) is None:
                    break
                self._run_job(job)
            if (now_s := time.monotonic()) - maintained_s >= 1:
                self._run_job(partial(self._run_maintenance, maintained_s := now_s))
        if self._recorder:
            self._recorder.close()
        self._recordings.flush_deletion_logs()

    def _run_job(self, job: Callable[[], None]) -> None:
        start_s = time.monotonic()
        self._job_start_s = start_s
        try:
            job()
        except (OSError, FollowcamError) as error:
            self.fault = describe_write_error(error, self._state_directory)
            self._failed_s = time.monotonic()
            if self._recorder:
                self._recorder.close()
        if (end_s := time.monotonic()) - start_s > _BLOCKED_JOB_S:
            self._blocked_s = end_s
        self._job_start_s = math.inf

    def _run_maintenance(self, now_s: float) -> None:
        if self._recorder and self._jobs.empty():  # a backlog is not a gap in the video
            self._recorder.close_idle_segment(now_s - self._latency_s)
        if self.fault and now_s - self._failed_s > _RETRY_S - 1:
            self._recordings.enforce_quota()
            self.fault = None
        self._recordings.run_maintenance()
        visit = self._visits.current
        if self._visit_name and visit and now_s - self._saved_s > _SAVE_INTERVAL_S:
            self._save_visit(visit)

    def _write_packet(self, packet: Packet, visit: Visit | None) -> None:
        assert self._recorder
        if visit:
            self._recorder.extend_clip(visit.last_tracked_s)
        if not packet.is_audio:
            self._latency_s = time.monotonic() - packet.time_s
        if self.fault in (None, _SLOW_DISK_FAULT, _OVERLOAD_FAULT):
            self._recorder.write_packet(packet)

    def _capture_thumbnail(self, image: RawImage, box: Box) -> None:
        self._jpeg = encode_thumbnail(image, box)

    def _publish_event(self, event: VisitEventKind, visit: Visit) -> None:
        """Save the visit and emit its event. The event is emitted even if the save fails."""
        if event == "start":
            start_s = time.time() - (time.monotonic() - visit.start_s)
            self._visit_name = self._recordings.begin_recording(start_s)
            self._record = VisitRecord(start=datetime.fromtimestamp(start_s, timezone.utc))
        self._run_job(partial(self._save_visit, visit, with_thumbnail=event != "end"))
        if event == "better picture":
            return
        if self._recorder and event == "start":
            self._recorder.begin_clip(self._visit_name, visit.start_s)
        elif self._recorder:
            self._recorder.end_clip()
        name = self._visit_name
        if event == "end":
            self._visit_name = ""
            self._recordings.end_recording(name)
        self._hub.publish_visit(
            VisitEvent(event, self._record.to_json(self._recordings, name), self._jpeg)
        )

    def _save_visit(self, visit: Visit, with_thumbnail: bool = False) -> None:
        update = {"label": visit.label, "seconds": max(visit.last_tracked_s - visit.start_s, 0)}
        self._record = self._record.model_copy(update=update)
        self._saved_s = time.monotonic()
        self._recordings.enforce_quota()
        self._record.save(self._recordings, self._visit_name)
        if with_thumbnail:
            save_private_file(self._recordings.get_path(self._visit_name, "jpg"), self._jpeg)
        self._recordings.update_size(self._visit_name)
