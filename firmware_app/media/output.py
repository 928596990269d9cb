"""The live output: crops and encodes frames, or copies the camera's H.264, for every sink."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from firmware_app.camera.packets import AudioSamples, Packet
from firmware_app.camera.raw_image import RawImage
from firmware_app.camera.settings import escape_credentials, redact_source
from firmware_app.estimation.odometry.timestamp_filter import TimestampFilter
from firmware_app.geometry import Box
from firmware_app.media.encoder import EncoderConfig
from firmware_app.media.h264 import HARDWARE_ENCODER, SOFTWARE_ENCODER, RawFrame
from firmware_app.media.loopback import LoopbackDevice
from firmware_app.media.publisher import PublisherConfig
from firmware_app.media.settings import CAMERA_AUDIO, OutputSettings
from firmware_app.media.worker import DroppedMessage, WorkerProcess

_MAX_QUEUED_IMAGES = 3
_ENCODER_TIMEOUT_S = 2.0
_PUBLISHER_TIMEOUT_S = 10.0
_STREAM_COPY_TIMEOUT_S = 1.0  # since the camera's last packet
_MAX_HARDWARE_FAILURES = 2  # then only the software encoder is used
_MAX_DROPPED_FRACTION = 0.1
_MIN_DROPPED_COUNT = 10
_DROP_WINDOW_S = 10.0
_ENCODER_RESTART_FAULT = "The encoder hung or exited, and is restarting. Check for low memory."
_OVERLOAD_FAULT = (
    "The processor is overloaded, so the output drops frames. Lower output.size or camera.fps."
)


class _EventWindow:
    """Counts the events of the last `_DROP_WINDOW_S`. Safe across threads."""

    def __init__(self) -> None:
        self._times_s: deque[float] = deque(maxlen=10_000)
        self._lock = threading.Lock()

    def add_event(self) -> None:
        with self._lock:
            self._times_s.append(time.monotonic())

    def count_events(self) -> int:
        start_s = time.monotonic() - _DROP_WINDOW_S
        with self._lock:
            while self._times_s and self._times_s[0] < start_s:
                self._times_s.popleft()
            return len(self._times_s)


class VideoOutput:
    """Sends the shot to publishers, loopback devices and `record_packet`, off the frame loop."""

    def __init__(
        self,
        settings: OutputSettings,
        fps: float,
        allows_stream_copy: bool,
        record_packet: Callable[[Packet], None] | None,
    ) -> None:
        """`allows_stream_copy` means that the shot is the camera's unmodified image."""
        self._settings = settings
        self._fps = fps
        self._record_packet = record_packet
        self._allows_stream_copy = allows_stream_copy and not settings.bitrate_kbps
        self._last_copy_s = -math.inf
        self._loopbacks = [LoopbackDevice(each) for each in settings.publish if each[0] == "/"]
        self._publishers = [
            self._create_publisher(each) for each in settings.publish if each[0] != "/"
        ]
        self._encoder: WorkerProcess | None = None  # started on first use
        self._encoder_lock = threading.Lock()
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue(_MAX_QUEUED_IMAGES)
        self._thread = threading.Thread(target=self._run_jobs, name="output", daemon=True)
        self._timestamp_filter = TimestampFilter()
        self._submitted_frames = _EventWindow()
        self._dropped_frames = _EventWindow()

    def _create_publisher(self, address: str) -> WorkerProcess:
        name = redact_source(address)
        audio_codec = self._settings.active_audio_codec
        config = PublisherConfig(escape_credentials(address), name, audio_codec)
        fault = f"The publisher process for {name} hung or exited, and is restarting."
        module = PublisherConfig.__module__
        return WorkerProcess(module, lambda _: config, lambda _: None, _PUBLISHER_TIMEOUT_S, fault)

    def _build_encoder_config(self, failure_count: int) -> EncoderConfig:
        settings = self._settings
        hardware = (HARDWARE_ENCODER,) if failure_count < _MAX_HARDWARE_FAILURES else ()
        return EncoderConfig(
            (*hardware, SOFTWARE_ENCODER),
            self._fps,
            settings.bitrate_kbps,
            settings.active_audio_codec,
            None if settings.audio == CAMERA_AUDIO else settings.audio,
            settings.audio_delay_s,
        )

    @property
    def faults(self) -> dict[str, str | None]:
        sinks: list[WorkerProcess | LoopbackDevice] = [*self._publishers, *self._loopbacks]
        frame_count = self._submitted_frames.count_events()
        limit = max(_MAX_DROPPED_FRACTION * frame_count, _MIN_DROPPED_COUNT)
        overload_fault = _OVERLOAD_FAULT if self._dropped_frames.count_events() > limit else None
        return {
            "encoder": (self._encoder and self._encoder.fault) or overload_fault,
            "publish": " ".join(each.fault for each in sinks if each.fault) or None,
        }

    @property
    def _needs_packets(self) -> bool:
        return bool(self._record_packet or self._publishers)

    def start(self) -> None:
        self._thread.start()
        for publisher in self._publishers:
            publisher.start()
        if self._needs_packets and (self._settings.audio or not self._allows_stream_copy):
            self._ensure_encoder()

    def close(self) -> None:
        if self._thread.is_alive():
            self._jobs.put(None)
            self._thread.join(timeout=1)
        for component in (self._encoder, *self._publishers, *self._loopbacks):
            if component:
                component.close()

    def submit_image(
        self, image: RawImage, box: Box, size_px: tuple[int, int], arrival_s: float
    ) -> None:
        """Queue the crop `box` of `image`, or drop it if the queue is full. It never blocks."""
        time_s = image.time_s or self._timestamp_filter.filter_timestamp(arrival_s)
        should_encode = self._needs_packets and not self._is_copying
        self._submitted_frames.add_event()
        if self._jobs.full():
            self._dropped_frames.add_event()
        elif should_encode or self._loopbacks:
            self._jobs.put(partial(self._write_image, image, box, size_px, time_s, should_encode))

    def handle_camera_media(self, media: Packet | AudioSamples) -> None:
        """Forward the camera's audio to the encoder, and its H.264 to the sinks if allowed."""
        if isinstance(media, AudioSamples):
            if self._needs_packets:
                self._ensure_encoder().send(media)
        elif self._allows_stream_copy and (media.kind == "key" or self._is_copying):
            self._last_copy_s = time.monotonic()
            self._dispatch_packet(media)

    @property
    def _is_copying(self) -> bool:
        return time.monotonic() - self._last_copy_s < _STREAM_COPY_TIMEOUT_S

    def _ensure_encoder(self) -> WorkerProcess:
        with self._encoder_lock:
            if self._encoder is None:
                self._encoder = WorkerProcess(
                    EncoderConfig.__module__,
                    self._build_encoder_config,
                    self._handle_encoder_reply,
                    _ENCODER_TIMEOUT_S,
                    _ENCODER_RESTART_FAULT,
                )
                self._encoder.start()
            return self._encoder

    def _handle_encoder_reply(self, reply: Packet | DroppedMessage) -> None:
        if isinstance(reply, DroppedMessage):
            self._dropped_frames.add_event()
        elif reply.is_audio or not self._is_copying:
            self._dispatch_packet(reply)

    def _dispatch_packet(self, packet: Packet) -> None:
        for publisher in self._publishers:
            publisher.send(packet)
        if self._record_packet:
            self._record_packet(packet)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            job()

    def _write_image(
        self,
        image: RawImage,
        box: Box,
        size_px: tuple[int, int],
        time_s: float,
        should_encode: bool,
    ) -> None:
        frame = RawFrame(image.crop_and_resize(box, size_px).to_i420(), image.matrix, time_s)
        if should_encode:
            encoder = self._ensure_encoder()
            if not (encoder.send(frame) or encoder.is_starting):
                self._dropped_frames.add_event()
        for loopback in self._loopbacks:
            loopback.write(frame)
