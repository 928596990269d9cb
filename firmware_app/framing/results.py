"""What the target manager reports for a frame. Boxes are in its pixels."""

from typing import Literal, NamedTuple

from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.target_tracker import State, TargetTracker
from firmware_app.detection.detector import DetectionRequest
from firmware_app.geometry import Box

EXCLUDED_REASON = "it is in a zone where nobody is followed"
# Of the previous subject: another was better, or it was the audience or a poster.
Correction = Literal["replaced", "rejected"]


class TrackSummary(NamedTuple):
    """One object in view."""

    id: int
    label: str | None
    box: Box
    is_subject: bool


class TrackedObjects(NamedTuple):
    """The subject and the others of its class, for composing a shot."""

    box: Box  # what was selected, which may be a part such as a face
    body: Box
    label: str | None = None
    right_px_s: float = 0.0
    others: tuple[Box, ...] = ()

    @classmethod
    def from_target(cls, target: TargetTracker, frame: RegisteredFrame) -> "TrackedObjects":
        return cls(
            target.box if target.model.target_class.is_part else target.binding.body,
            target.binding.body,
            target.label,
            target.track.state.velocity.real * frame.transform.scale,
            tuple(each.box for each in target.binding.peers if each.presence > 0.05),
        )


class TrackingResult(NamedTuple):
    """The subject in one frame, and the detector run that it calls for."""

    state: State
    box: Box | None = None
    peak: float = 0.0
    apce: float = 0.0
    confidence: float = 0.0  # the probability that the box is on the subject
    request: DetectionRequest | None = None
    objects: TrackedObjects | None = None  # while tracking
