"""Drives a target manager through synthetic frames, with a detector that returns ground truth."""

from collections.abc import Callable, Sequence
from typing import Any

from firmware_app.camera.files import Frame
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import DetectionRequest
from firmware_app.framing.manager_factory import create_target_manager
from firmware_app.framing.results import TrackingResult
from firmware_app.framing.settings import TargetSettings
from firmware_app.geometry import Box, Image
from testing.scenes import BLUE, RED, YELLOW, draw_frame, draw_sprite

LEFT = Box(60, 130, 40, 100)
RIGHT = Box(380, 140, 40, 100)
LARGE = Box(300, 100, 60, 150)
SUBJECT = draw_sprite(RED)
DISTRACTOR = draw_sprite(BLUE, YELLOW)

FigureSource = Callable[[int], Sequence[tuple[Image, Box]]]


class Scenario:
    """Runs at 30 frames per second. `target` holds the keys of the `target` section."""

    def __init__(
        self,
        latency_frames: int = 1,
        score: float = 0.9,
        labels: tuple[str, ...] = ("person", "dog"),
        preset: str = "default",
        **target: Any,
    ) -> None:
        settings = TargetSettings.model_validate(target or {"class": "person"})
        self.manager = create_target_manager(settings, labels, preset)
        self.latency_frames = latency_frames
        self.score = score
        self.to_detected_box: Callable[[Box], Box] = lambda box: box
        self.frame_index = 0  # of the next frame
        self.requests: list[tuple[int, DetectionRequest]] = []  # with their frames' indices
        self.frames: list[Frame] = []  # the latest 21
        self._pending: dict[int, list[Detection]] = {}

    def run_frames(
        self, frame_count: int, get_figures: FigureSource = lambda _: []
    ) -> list[TrackingResult]:
        """`get_figures(frame_index)` returns each figure's (sprite, box), back to front."""
        results = []
        for _ in range(frame_count):
            figures = get_figures(self.frame_index)
            self.frames = [*self.frames[-20:], Frame(draw_frame(*figures), self.frame_index / 30)]
            self.manager.handle_detections(self._pending.pop(self.frame_index, None))
            results.append(self.manager.process_frame(self.frames[-1]))
            if request := results[-1].request:
                assert not self._pending, "a request was made while another was pending"
                self.requests.append((self.frame_index, request))
                boxes = [self.to_detected_box(box) for _, box in figures]
                self._pending[self.frame_index + self.latency_frames] = [
                    Detection("person", self.score, box)
                    for box in boxes
                    if request.region.contains(box.centre)
                ]
            self.frame_index += 1
        return results

    def override_detections(self, *detections: Detection) -> None:
        """Replace the pending request's result, and deliver it before the next frame."""
        self._pending = {self.frame_index: list(detections)}


def repeat_figures(*figures: tuple[Image, Box]) -> FigureSource:
    """The same stationary `figures` in every frame."""
    return lambda _: figures


def is_tracking_at(result: TrackingResult, box: Box) -> bool:
    return result.state == "tracking" and result.box is not None and result.box.iou(box) > 0.6
