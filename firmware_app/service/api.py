"""The public `Follower`: the daemon's pipeline, for a program that supplies the frames."""

import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from firmware_app.association.identity import Identity
from firmware_app.camera.files import Frame
from firmware_app.camera.live import Capture
from firmware_app.camera.raw_image import RawImage, compute_downscale_factor
from firmware_app.config.section import validate_section
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import DetectionRequest
from firmware_app.detection.labels import resolve_labels
from firmware_app.detection.worker import DetectorBackend, DetectorWorker
from firmware_app.errors import FollowcamError
from firmware_app.estimation.lens import Rotation
from firmware_app.framing.results import TrackSummary
from firmware_app.framing.settings import TargetSettings
from firmware_app.geometry import Box, Image, Pair
from firmware_app.pipeline import Inputs, Pipeline
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.service.detector_loading import load_detector
from firmware_app.service.warm_up import warm_up
from firmware_app.settings import Settings
from firmware_app.storage.identity_file import load_target_identity, save_identity
from firmware_app.tracking.patches import as_bgr
from firmware_app.tracking.validation import check_box, check_frame

# Maps a BGR image to the class, score and box of each object in it.
DetectFunction = Callable[[Image], Iterable[tuple[str, float, Sequence[float]]]]
_Selection = tuple[Box | Pair | Identity | None, tuple[str, ...]]  # in source pixels, with labels
_PREVIEW_TIMEOUT_S = 3.0


@dataclass
class _TracksUsage:
    """Shared by a `Follower` and its results. Unlike a callback, it lets a result be pickled."""

    was_read: bool = False


class _SubjectFields(NamedTuple):
    time_s: float
    state: str
    label: str | None
    box: Box | None
    confidence: float
    bearing_deg: Pair | None
    size_deg: Pair | None
    bearing_rate_deg_s: Pair | None
    size_rate_deg_s: Pair | None


class FollowResult(_SubjectFields):
    """The subject in one frame. `box` is in its pixels, and angles are positive right and up.

    `subject` and `tracks` are not items of the tuple, which programs may unpack.
    """

    subject = 0  # increases at each change of subject
    _tracks: tuple[TrackSummary, ...] = ()
    _usage = _TracksUsage()

    @property
    def tracks(self) -> list[TrackSummary]:
        """Every object in view. For 3 s after a read, the detector also covers the whole frame."""
        self._usage.was_read = True
        return list(self._tracks)


class _CallbackDetector:
    """Adapts a `DetectFunction` to `DetectorBackend`."""

    description = "callback"

    def __init__(self, detect: DetectFunction, classes: tuple[str, ...]) -> None:
        self._detect = detect
        self.labels = classes or ("anything",)
        self.yield_to_frame_loop: Callable[[], object] = lambda: None

    def process_request(self, request: DetectionRequest) -> list[Detection]:
        # A copy, since the callback may draw on it.
        rows = self._detect(request.image.copy())
        found = (Detection(str(n), float(score), Box(*map(float, box))) for n, score, box in rows)
        return [
            each
            for each in sorted(found, key=lambda each: -each.score)
            if each.score > request.threshold and request.region.contains(each.box.centre)
        ]


class Follower:
    """Follows one subject: the `target` class, the first frame's `box`, or an `identity` file's.

    `detector` is the name of a built model, a `DetectFunction`, or False for none.
    """

    def __init__(
        self,
        target: str | Sequence[str] = (),
        *,
        box: Sequence[float] | None = None,
        identity: str | os.PathLike[str] | None = None,
        hfov_deg: float = 62.0,
        detector: DetectFunction | str | bool | None = None,
    ) -> None:
        if not target and box is None and identity is None:
            raise FollowcamError(
                'target or box is required: target="person", box=(x, y, w, h) or identity=FILE.'
            )
        model = {"model": detector} if isinstance(detector, str) else {}
        sections = {
            "camera": {"hfov_deg": hfov_deg},
            "target": _build_target_section(target, box, identity),
            "detector": {"enabled": detector is not False, **model},
        }
        self._settings = validate_section(Settings, sections)
        self._identity = load_target_identity(self._settings.target)
        warm_up()
        backend: DetectorBackend | None
        if callable(detector):
            backend = _CallbackDetector(detector, self._settings.target.classes)
        else:
            backend = load_detector(self._settings)
        self._labels = tuple(backend.labels) if backend else ()
        self._worker = DetectorWorker(backend) if backend else None
        if self._worker:
            self._worker.start()
        self._pipeline: Pipeline | None = None
        self._latest: tuple[RawImage, Frame] | None = None
        self._selection: _Selection | None = None  # from `set_target`, before the first frame
        self._usage = _TracksUsage()
        self._preview_until_s = -math.inf
        self._time_s = -math.inf
        self._is_closed = False

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        if self._worker:
            self._worker.close()
            self._worker.join()

    def update(
        self, frame: Image, time_s: float | None = None, turn_deg: Pair | None = None
    ) -> FollowResult:
        """Track the subject in `frame`, without waiting for the detector.

        `time_s` is the capture time, by default now. `turn_deg` is the camera's rotation right and
        up since the previous frame.
        """
        time_s = time.monotonic() if time_s is None else float(time_s)
        self._check_update(time_s, turn_deg)
        image = RawImage((as_bgr(check_frame(frame)),))
        pipeline = self._get_pipeline(image)
        if pipeline.config.reduction == 1:  # the caller may reuse the array
            image = image.map_planes(lambda plane: plane.copy())
        tracked_frame = Capture.from_raw_image(image, time_s).frame
        if self._selection:
            _select_target(pipeline, image, tracked_frame, self._selection)
            self._selection = None
        self._latest = image, tracked_frame
        self._time_s = time_s
        if self._usage.was_read:
            self._usage.was_read = False
            self._preview_until_s = time_s + _PREVIEW_TIMEOUT_S
        worker = self._worker
        if worker:
            pipeline.target_manager.handle_detections(worker.pop_result(pipeline.target_manager))
        rotation = None if turn_deg is None else Rotation(*map(float, turn_deg))
        is_previewing = time_s < self._preview_until_s
        inputs = Inputs(tracked_frame, time_s, rotation=rotation, is_previewing=is_previewing)
        decision = pipeline.step(inputs)
        result = decision.tracking
        pipeline.update_deferred(time_s)
        if worker and result.request:
            worker.submit_request(pipeline.target_manager, result.request)
        box = pipeline.config.to_source_box(result.box)
        label = pipeline.target_manager.label
        output = FollowResult(
            time_s, result.state, label, box, result.confidence, *decision.bearing
        )
        output.subject = pipeline.target_manager.subject_id
        output._tracks, output._usage = tuple(pipeline.list_tracks()), self._usage
        return output

    def set_target(
        self,
        target: str | Sequence[str] = (),
        *,
        box: Sequence[float] | None = None,
        identity: str | os.PathLike[str] | None = None,
        point: Sequence[float] | None = None,
        track: int | None = None,
    ) -> None:
        """Change the subject. `box`, `point` and the id `track` refer to the latest frame."""
        count = sum(each is not None for each in (box, identity, point, track))
        if count > 1 or not (count or target):
            raise FollowcamError("Give a target class, or one of box, identity, point and track.")
        settings = validate_section(TargetSettings, _build_target_section(target, box, identity))
        if not (count or self._worker):
            raise FollowcamError("A target class needs the detector. Give a box or a point.")
        labels = settings.classes
        if self._worker and not isinstance(self._worker.detector, _CallbackDetector):
            labels = resolve_labels(labels, self._labels)
        choice: Box | Pair | Identity | None = load_target_identity(settings)
        if settings.box:
            choice = Box(*settings.box)
        elif point is not None:
            if len(point) != 2:
                raise FollowcamError(f"point {point} must be two numbers: x and y.")
            choice = float(point[0]), float(point[1])
        elif track is not None:
            tracks = self._pipeline.list_tracks() if self._pipeline and self._latest else []
            if (summary := next((each for each in tracks if each.id == track), None)) is None:
                raise FollowcamError(f"track {track} is not an id in the latest result's tracks.")
            choice = summary.box
        if self._pipeline and self._latest:
            _select_target(self._pipeline, *self._latest, (choice, labels))
        else:
            self._selection = choice, labels

    def save_identity(self, path: str | os.PathLike[str]) -> None:
        """Save the subject's appearance for `identity`, even if they are no longer in view."""
        target = self._pipeline.target_manager.target if self._pipeline else None
        if not (target and target.has_been_held):
            raise FollowcamError("There is no subject to save. Wait for the state `tracking`.")
        save_identity(Path(path), target.export_identity())

    def _check_update(self, time_s: float, turn_deg: Pair | None) -> None:
        if self._is_closed:
            raise FollowcamError("This Follower is closed. Create another.")
        if not self._time_s <= time_s < math.inf:
            raise FollowcamError(
                f"time_s {time_s} must be finite, and not before the previous {self._time_s}."
            )
        if turn_deg is not None and not (len(turn_deg) == 2 and math.isfinite(sum(turn_deg))):
            raise FollowcamError(f"turn_deg {turn_deg} must be two finite numbers: right and up.")
        if self._worker and (error := self._worker.error):
            self._worker.error = None
            raise FollowcamError(f"The detector failed: {error!r}.") from error

    def _get_pipeline(self, image: RawImage) -> Pipeline:
        size_px = image.size_px
        if self._pipeline is None:
            if (box := self._settings.target.box) and not self._selection:
                check_box(box, image.planes[0])
            reduction = compute_downscale_factor(size_px)
            config = PipelineConfig(
                self._settings, size_px, self._labels, reduction=reduction, identity=self._identity
            )
            self._pipeline = Pipeline(config)
        if size_px != (expected_px := self._pipeline.config.size_px):
            raise FollowcamError(f"frame size {size_px} is not {expected_px}. Use a new Follower.")
        return self._pipeline


def _build_target_section(
    target: str | Sequence[str], box: Sequence[float] | None, identity: object
) -> dict[str, object]:
    return {"class": target or (), "box": None if box is None else tuple(box), "identity": identity}


def _select_target(
    pipeline: Pipeline, image: RawImage, frame: Frame, selection: _Selection
) -> None:
    """Validate `selection` against `image`, and apply it to `frame`, the tracked copy of that."""
    choice, labels = selection
    if isinstance(choice, Box):
        check_box(choice, image.planes[0])
        choice = pipeline.config.to_frame_box(choice)
    elif choice and not isinstance(choice, Identity):
        if not image.bounds.contains(choice):
            raise FollowcamError(f"point {choice} is outside the frame of size {image.size_px}.")
        choice = pipeline.config.to_frame_box(Box(*choice, 0, 0))[:2]
    pipeline.target_manager.select_target([frame], choice, labels)
