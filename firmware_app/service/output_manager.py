"""Connects the frame loop and the camera to the video output and the visit recorder."""

import time
from typing import TYPE_CHECKING

from firmware_app.camera.live import LiveCamera
from firmware_app.service.visit_recorder import VisitRecorder
from firmware_app.settings import Settings
from firmware_app.storage.recordings import Recordings
from firmware_app.web.state_hub import StateHub, StatusUpdate

if TYPE_CHECKING:
    from firmware_app.media.output import VideoOutput


class OutputManager:
    """Owns the video output and the visit recorder. A reload reuses it if its inputs match."""

    def __init__(
        self, settings: Settings, camera: LiveCamera, recordings: Recordings, hub: StateHub
    ) -> None:
        self._camera = camera
        self._hub = hub
        self._frame_count = 0
        self._visit_recorder = VisitRecorder(settings, recordings, hub)
        self._output: VideoOutput | None = None
        on_packet = self._visit_recorder.record_packet if settings.record.video != "off" else None
        if on_packet or settings.output.publish:
            from firmware_app.media import output  # slow to import

            may_copy = settings.camera.allows_stream_copy and not settings.is_cropping
            self._output = output.VideoOutput(
                settings.output, settings.camera.fps, may_copy, on_packet
            )

    @property
    def faults(self) -> dict[str, str | None]:
        output_faults = self._output.faults if self._output else {}
        return output_faults | {"recording": self._visit_recorder.fault}

    def start(self) -> None:
        self._visit_recorder.start()
        if self._output:
            self._output.start()
            self._camera.on_media = self._output.handle_camera_media
        self._frame_count = self._hub.latest.status.frame_count
        self._hub.status_updates.add_listener(self._handle_status)

    def close(self) -> None:
        self._hub.status_updates.remove_listener(self._handle_status)
        if self._output:
            self._camera.on_media = None
            self._output.close()
        self._visit_recorder.close()

    def _handle_status(self, update: StatusUpdate) -> None:
        is_new = update.status.frame_count != self._frame_count
        self._frame_count = update.status.frame_count
        self._visit_recorder.handle_status(
            update if is_new else StatusUpdate(update.status), time.monotonic()
        )
        if self._output and is_new and (capture := update.capture):
            self._output.submit_image(capture.raw_image, *update.output_geometry, capture.time_s)
