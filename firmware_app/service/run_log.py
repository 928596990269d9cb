"""The run log: the pipeline's inputs and decisions, for `followcam replay`.

The file is lines of JSON, each followed by the images whose lengths it lists under "jpegs". The
first line is a header with the pipeline's config, and each later one is a frame or, after a reload,
another header. A truncated log is valid up to its last complete record.
"""

import base64
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from firmware_app.camera.files import Frame
from firmware_app.control.settings import CropSettings, Preset
from firmware_app.detection.decode import Detection
from firmware_app.errors import FollowcamError
from firmware_app.estimation.calibration.result import Calibration
from firmware_app.estimation.persistent_state import KeyframeMap, LastPose, PersistentState
from firmware_app.framing.commands import DisplayedFrame, OperatorCommand, QueuedCommand
from firmware_app.framing.settings import TargetSettings
from firmware_app.framing.zone_map import PresetsAndZones
from firmware_app.geometry import Box
from firmware_app.gimbal.protocol import Command, Pose
from firmware_app.gimbal.protocol_session import PositionFeedback
from firmware_app.images import from_jpeg, from_png, to_png
from firmware_app.pipeline import Decision, Inputs
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.settings import Settings
from firmware_app.storage.state import migrate_home_preset

VERSION = 6
_MAX_LINE_BYTES = 1 << 20
_MAX_JPEG_BYTES = 1 << 26
# What decisions depend on. Secrets, addresses and identities stay out of a file meant for sharing.
_LOGGED_SETTINGS: Any = {
    "camera": {"hfov_deg", "rotate", "mirror", "flip"},
    "output": set(CropSettings.model_fields),
    "target": set(TargetSettings.model_fields) - {"identity"},
    **dict.fromkeys(("framing", "loss", "presets", "zones", "gimbal", "tracker"), True),
}


class DamagedLogError(FollowcamError):
    """A run log is damaged after one or more valid frames."""


class InheritedState(NamedTuple):
    """What a pipeline inherited from its predecessor. It is stored as a list, in this order."""

    has_estimator: bool = False
    has_subject: bool = False
    box: list[float] | None = None  # of the tracked subject, in source pixels
    has_identity: bool = False  # a configured or remembered one, which is not logged


class RunHeader(NamedTuple):
    """The record that precedes each pipeline's first frame."""

    config: PipelineConfig
    inherited: InheritedState


class FrameEntry(NamedTuple):
    """One frame's inputs, with the tracking state and gimbal command that resulted."""

    detections: list[Detection] | None  # handled just before the frame
    inputs: Inputs
    state: str
    command: Command | None


def _encode_record(fields: dict[str, Any], jpegs: Sequence[bytes] = ()) -> bytes:
    line = json.dumps(fields | {"jpegs": [len(jpeg) for jpeg in jpegs]}, separators=(",", ":"))
    return b"".join([line.encode(), b"\n", *jpegs])


def _encode_detection(detection: Detection) -> tuple[object, ...]:
    return *detection[:3], base64.b64encode(detection.embedding_bytes).decode()


def _decode_detection(label: str, score: float, box: list[float], embedding: str = "") -> Detection:
    """Up to version 5 there is no embedding, and a row with no label is not a detection."""
    return Detection(label, score, Box(*box), base64.b64decode(embedding))


def encode_header(config: PipelineConfig, inherited: InheritedState) -> bytes:
    settings = config.settings.model_dump(mode="json", include=_LOGGED_SETTINGS, by_alias=True)
    if settings["gimbal"]:
        settings["gimbal"]["port"] = "replayed"
    calibration: Any = config.calibration and config.calibration.model_dump() | {"hardware": {}}
    last_pose, keyframe_map, images = config.persistent_state
    fields = {
        "version": VERSION,
        "settings": settings,
        "size_px": config.size_px,
        "labels": config.labels,
        "calibration": calibration,
        "paused": config.is_paused,
        "places": config.presets_and_zones.model_dump(),
        "memory": {"last": last_pose.model_dump(), "room": keyframe_map.model_dump()},
        "reduction": config.reduction,
        "paused_view": config.paused_view and config.paused_view.model_dump(),
        "kept": inherited,
    }
    return _encode_record(fields, list(map(to_png, images)))


def encode_frame(
    jpeg: bytes, detections: list[Detection] | None, inputs: Inputs, decision: Decision
) -> bytes:
    fields: dict[str, Any] = {
        "seen_s": inputs.frame.time_s,
        "now_s": inputs.now_s,
        "answer": detections and list(map(_encode_detection, detections)),
        "connected": inputs.is_connected,
        "report": inputs.feedback,
        "send_latency_s": inputs.send_latency_s,
        "is_job_running": inputs.is_job_running,
        "is_previewing": inputs.is_previewing,
        "orders": [
            (command.model_dump(by_alias=True), [frame.time_s for frame in displayed])
            for command, displayed, _ in inputs.commands
        ],
        "state": decision.tracking.state,
        "command": decision.actuation.command,
    }
    jpegs = (frame.jpeg for queued in inputs.commands for frame in queued.displayed_frames)
    return _encode_record(fields, [jpeg, *jpegs])


def _read_records(file: BinaryIO) -> Iterator[tuple[dict[str, Any], list[bytes]]]:
    while (line := file.readline(_MAX_LINE_BYTES)).endswith(b"\n") or len(line) == _MAX_LINE_BYTES:
        fields = json.loads(line)
        lengths = fields.pop("jpegs")
        jpegs = [file.read(min(max(length, 0), _MAX_JPEG_BYTES)) for length in lengths]
        if list(map(len, jpegs)) != lengths:
            return
        yield fields, jpegs


def _decode_frame(fields: dict[str, Any], jpegs: list[bytes]) -> FrameEntry:
    images = iter(jpegs)
    rows = fields["answer"]
    if "report" in fields:
        feedback = fields["report"]
    else:  # version 1 has only the pose, with no time or zoom
        feedback = fields["pose"] and [fields["pose"], fields["now_s"]]
    inputs = Inputs(
        Frame(from_jpeg(next(images)), fields["seen_s"]),
        fields["now_s"],
        fields["connected"],
        PositionFeedback(Pose(*feedback[0]), *feedback[1:]) if feedback else None,
        tuple(
            QueuedCommand(
                OperatorCommand(**command),
                tuple(DisplayedFrame(next(images), time_s) for time_s in times_s),
            )
            for command, times_s in fields["orders"]
        ),
        send_latency_s=fields.get("send_latency_s", 0.0),  # since version 5, as is the next
        is_job_running=fields.get("is_job_running", False),
        is_previewing=fields.get("is_previewing", False),  # since version 6
    )
    detections = rows and [_decode_detection(*row) for row in rows if row[0]]
    command = fields["command"] and Command(*fields["command"])
    return FrameEntry(detections, inputs, fields["state"], command)


def _decode_header(fields: dict[str, Any], pngs: list[bytes]) -> RunHeader:
    settings = Settings(**fields["settings"])
    calibration = fields["calibration"]
    state = PersistentState()
    if stored := fields.get("memory"):
        images = tuple(map(from_png, pngs))
        state = PersistentState(LastPose(**stored["last"]), KeyframeMap(**stored["room"]), images)
    elif fields["pose"]:  # version 1
        state = PersistentState(LastPose(pose_deg=fields["pose"]))
    width, height = fields["size_px"]
    config = PipelineConfig(
        settings,
        (width, height),
        tuple(fields["labels"]),
        calibration and Calibration(**calibration),
        fields["paused"],
        PresetsAndZones(**fields["places"])
        if "places" in fields
        else migrate_home_preset(fields["home_deg"]),
        state,
        fields.get("reduction", 1),
        Preset(**view) if (view := fields.get("paused_view")) else None,
    )
    return RunHeader(config, InheritedState(*fields.get("kept", ())))


def _decode_records(path: Path) -> Iterator[Any]:
    frame_count = 0
    try:
        with path.open("rb") as file:
            records = _read_records(file)
            fields, images = next(records)
            if (version := fields["version"]) <= VERSION:
                yield _decode_header(fields, images)
                for fields, images in records:
                    is_frame = "version" not in fields
                    yield (_decode_frame if is_frame else _decode_header)(fields, images)
                    frame_count += is_frame
                return
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError):
        if frame_count:
            message = f"{path} is damaged after its first {frame_count} frames."
            raise DamagedLogError(message) from None
        raise FollowcamError(
            f"{path} is damaged, or is not a run log. Give a .run file from state_dir/recordings."
        ) from None
    raise FollowcamError(f"{path} has version {version}, from a later release. Upgrade followcam.")


def read_run_log(path: Path) -> tuple[RunHeader, Iterator[FrameEntry | RunHeader]]:
    """Return the first header, and a lazy iterator over the remaining records."""
    records = _decode_records(path)
    return next(records), records
