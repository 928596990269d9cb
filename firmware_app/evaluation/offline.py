"""Runs the follower on recorded video, with a synchronous detector so that it is deterministic."""

from firmware_app.association.parameters import Parameters
from firmware_app.camera.files import Frame
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import Detector
from firmware_app.framing.manager_factory import create_target_manager
from firmware_app.framing.results import TrackingResult
from firmware_app.framing.settings import TargetSettings
from firmware_app.geometry import Box, Image
from firmware_app.storage.identity_file import load_target_identity
from firmware_app.tracking.track import NOMINAL_FRAME_S

SBC_DETECTOR_LATENCY_S = 0.15  # typical of a single-board computer


class InlineDetector:
    """Detects synchronously, and delays each result by both `latency_s` and `latency_frames`."""

    def __init__(
        self, detector: Detector | None, latency_s: float, latency_frames: int = 1
    ) -> None:
        self._detector = detector
        self._latency_s = latency_s
        self._latency_frames = latency_frames
        self._pending: list[Detection] | None = None
        self._due_s = 0.0
        self._frames_remaining = 0
        self.labels = tuple(detector.labels) if detector else ()
        self.run_count = 0

    def poll_detections(self, time_s: float) -> list[Detection] | None:
        """Return the pending detections if they are due. Call this once per frame."""
        self._frames_remaining -= 1
        if self._frames_remaining > 0 or time_s < self._due_s:
            return None
        detections = self._pending
        self._pending = None
        return detections

    def submit_request(self, result: TrackingResult, time_s: float) -> None:
        """Run the detector if `result` requests it."""
        if result.request and self._detector:
            self._pending = self._detector.process_request(result.request)
            self._due_s = time_s + self._latency_s
            self._frames_remaining = self._latency_frames
            self.run_count += 1


class OfflineFollower:
    """A follower with an `InlineDetector`. `init` and `update` let it be scored as a tracker."""

    def __init__(
        self,
        detector: Detector | None,
        preset: str = "default",
        latency_s: float = SBC_DETECTOR_LATENCY_S,
        latency_frames: int = 1,
        parameters: Parameters | None = None,
    ) -> None:
        self._parameters = parameters
        self.detector = InlineDetector(detector, latency_s, latency_frames)
        self._preset = preset

    def start(self, target: TargetSettings) -> None:
        self.target_manager = create_target_manager(
            target,
            self.detector.labels,
            self._preset,
            self._parameters,
            load_target_identity(target),
        )

    def process_frame(self, frame: Frame) -> TrackingResult:
        self.target_manager.handle_detections(self.detector.poll_detections(frame.time_s))
        result = self.target_manager.process_frame(frame)
        self.detector.submit_request(result, frame.time_s)
        return result

    def init(self, image: Image, box: Box) -> None:
        self.start(TargetSettings(box=box))
        self._time_s = 0.0
        self.process_frame(Frame(image, self._time_s))

    def update(self, image: Image, time_s: float | None = None) -> tuple[bool, Box]:
        self._time_s = self._time_s + NOMINAL_FRAME_S if time_s is None else time_s
        result = self.process_frame(Frame(image, self._time_s))
        assert result.box is not None
        return result.state == "tracking", result.box
