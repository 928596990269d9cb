"""The daemon's status as a typed value, and its JSON form for HTTP and MQTT."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from firmware_app.control.actuator import ActuatorStatus
from firmware_app.framing.bearing import Bearing
from firmware_app.framing.commands import LastCommand
from firmware_app.framing.results import TrackSummary
from firmware_app.geometry import Box
from firmware_app.pipeline import Decision, Pipeline


class Status(NamedTuple):
    """Values are unrounded, and boxes are in pixels of the source."""

    state: str = "starting"
    # The subject.
    label: str | None = None
    subject_id: int = 0
    box: Box | None = None
    confidence: float = 0.0
    bearing: Bearing = Bearing()
    peak: float = 0.0
    apce: float = 0.0
    reason: str = ""  # for the latest change of state
    is_chosen: bool = False  # by the operator
    can_undo: bool = False
    awaited: str | None = None  # "remembered" or "configured", until that identity is first seen
    tracks: list[TrackSummary] | None = None  # of all objects in view; None with no detector
    # The view. The sizes are None until the first frame.
    actuator_kind: str | None = None
    actuator: ActuatorStatus = ActuatorStatus()
    is_paused: bool = False
    size_px: tuple[int, int] | None = None
    output_px: tuple[int, int] | None = None
    crop: Box | None = None
    # The daemon.
    frame_count: int = 0
    fps: float = 0.0
    dropped_count: int = 0
    detector_run_counts: Mapping[str, int] = MappingProxyType({})  # by trigger
    is_connected: bool = False
    faults: Mapping[str, str] = MappingProxyType({})
    last_command: LastCommand = LastCommand(0)
    clock_s: float | None = None  # monotonic

    @property
    def detector_run_count(self) -> int:
        return sum(self.detector_run_counts.values())

    @property
    def summary(self) -> str:
        return " ".join(filter(None, [self.state, self.label, "(paused)" * self.is_paused]))

    def mark_blind(self) -> "Status":
        """This status during a camera fault, when nothing is known of the subject."""
        return self._replace(
            state="blind",
            label=None,
            box=None,
            confidence=0.0,
            bearing=Bearing(),
            tracks=None,
            actuator=self.actuator._replace(activity="stopped", error_deg=None),
            fps=0.0,
        )

    def serialize_subject(self) -> dict[str, Any]:
        """The keys that `/api/events` shares with `/api/status`."""
        return {
            "state": self.state,
            "class": self.label,
            "subject": self.subject_id,
            "box": round_values(self.box, 1),
            "confidence": round(self.confidence, 3),
            **{key: round_values(pair, 2) for key, pair in self.bearing._asdict().items()},
        }

    def to_json(self) -> dict[str, Any]:
        """The body of `/api/status`.

        Before the first frame it has only the daemon's keys and, if blind, those of `mark_blind`.
        """
        actuator = self.actuator
        fields: dict[str, Any] = {
            "state": self.state,
            "paused": self.is_paused,
            "frame": self.frame_count,
            "fps": round(self.fps, 1),
            "dropped": self.dropped_count,
            "detector_runs": self.detector_run_count,
            "connected": self.is_connected,
            "faults": dict(self.faults),
            "order": self.last_command._asdict(),
            "clock_s": self.clock_s and round(self.clock_s, 3),
        }
        if self.size_px is None:
            if self.state == "blind":
                fields |= dict.fromkeys(("class", "box", "error_deg", "everyone", *Bearing._fields))
                fields |= {"activity": actuator.activity, "confidence": self.confidence}
            return fields
        if actuator.calibration_progress is not None:
            fields["progress"] = actuator.calibration_progress
        objects = [
            {"id": each.id, "class": each.label, "box": list(map(round, each.box))}
            for each in self.tracks or ()
        ]
        return fields | {
            **self.serialize_subject(),
            "peak": round(self.peak, 3),
            "apce": round(self.apce, 1),
            "reason": self.reason,
            "chosen": self.is_chosen,
            "can_undo": self.can_undo,
            "awaited": self.awaited,
            "everyone": None if self.tracks is None else objects,
            "head": self.actuator_kind,
            "activity": actuator.activity,
            "pose_deg": round_values(actuator.pose_deg, 2),
            "zoom": actuator.zoom and round(actuator.zoom, 2),
            "zooms": actuator.has_zoom,
            "sure": actuator.is_pose_confident,
            "limit": actuator.limit,
            "error_deg": round_values(actuator.error_deg, 2),
            "calibrated": actuator.is_calibrated,
            "calibration": actuator.calibration_outcome,
            "calibration_error": actuator.calibration_error,
            "size": self.size_px,
            "output_size": self.output_px,
            "crop": round_values(self.crop, 2),
        }


def round_values(values: Iterable[float] | None, digits: int) -> list[float] | None:
    return None if values is None else [round(float(value), digits) for value in values]


def build_subject_status(pipeline: Pipeline, decision: Decision) -> Status:
    """Only the subject's fields, which are cheap enough to publish straight after the command."""
    result = decision.tracking
    manager = pipeline.target_manager
    is_calibrating = pipeline.actuator.modes.is_calibrating
    return Status(
        state="calibrating" if is_calibrating else result.state,
        label=manager.label,
        subject_id=manager.subject_id,
        box=None if is_calibrating else pipeline.config.to_source_box(result.box),
        confidence=result.confidence,
        bearing=decision.bearing,
        peak=result.peak,
        apce=result.apce,
        reason=manager.reason,
        is_chosen=manager.is_chosen,
        can_undo=manager.can_undo,
    )


def add_view_status(status: Status, pipeline: Pipeline, decision: Decision) -> Status:
    """Call it after `Pipeline.update_deferred`, which may correct the pose."""
    return status._replace(
        tracks=pipeline.list_tracks() if pipeline.config.labels else None,
        actuator_kind=pipeline.actuator.kind,
        actuator=pipeline.actuator.get_status(),
        size_px=pipeline.config.size_px,
        output_px=pipeline.config.output_px,
        crop=pipeline.config.to_source_box(decision.crop),
    )
