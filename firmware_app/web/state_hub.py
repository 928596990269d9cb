"""Thread-safe exchange between the frame loop and the operator interfaces."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from firmware_app.association.identity import Identity
from firmware_app.camera.live import Capture
from firmware_app.control.settings import Preset
from firmware_app.detection.labels import resolve_labels
from firmware_app.errors import FollowcamError
from firmware_app.estimation.relocalization.panorama import Panorama
from firmware_app.framing.commands import (
    SELECTION_COMMANDS,
    CommandQueue,
    CommandSequence,
    LastCommand,
    OperatorCommand,
    QueuedCommand,
)
from firmware_app.framing.manager_factory import check_identity_supported
from firmware_app.framing.zone_map import ZoneMap
from firmware_app.geometry import Box, Image
from firmware_app.status import Status
from firmware_app.storage.identity_store import IdentityStore
from firmware_app.storage.recordings import Recordings
from firmware_app.tracking.validation import check_box

Event = TypeVar("Event")


class StatusUpdate(NamedTuple):
    """A status, and the captured frame that it describes."""

    status: Status
    capture: Capture | None = None

    @property
    def output_geometry(self) -> tuple[Box, tuple[int, int]]:
        """The crop of the source image that is output, and the output size in pixels."""
        status = self.status
        assert status.size_px
        assert status.output_px
        return status.crop or Box(0, 0, *status.size_px), status.output_px

    @property
    def output_image(self) -> Image | None:
        if self.capture is None:
            return None
        return self.capture.raw_image.crop_and_resize(*self.output_geometry).to_bgr()


class VisitEvent(NamedTuple):
    """The start or end of a visit, with its best image."""

    event_type: str
    visit: dict[str, Any]
    jpeg: bytes

    @property
    def message(self) -> dict[str, Any]:
        return {"event_type": self.event_type, **self.visit}


class EventEmitter(Generic[Event]):
    """A list of listeners. They run in the emitting thread, so they must not block."""

    def __init__(self) -> None:
        self._listeners: tuple[Callable[[Event], None], ...] = ()
        self._lock = threading.Lock()

    def add_listener(self, listener: Callable[[Event], None]) -> None:
        with self._lock:
            self._listeners += (listener,)

    def remove_listener(self, listener: Callable[[Event], None]) -> None:
        with self._lock:
            self._listeners = tuple(each for each in self._listeners if each != listener)

    def emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)


class PreferenceStore(Protocol):
    """The settings that the page may change, by dotted name."""

    @property
    def values(self) -> dict[str, Any]: ...
    def update_values(self, changes: dict[str, Any], labels: tuple[str, ...]) -> None: ...


class StateHub:
    """The latest status, event emitters and the command queue. It persists across reloads."""

    def __init__(self, preferences: PreferenceStore | None = None) -> None:
        self.preferences = preferences
        self.labels: tuple[str, ...] = ()
        self.has_motors = False
        self.zone_map: ZoneMap | None = None  # None if there is no gimbal
        self.recordings: Recordings | None = None
        self.identities: IdentityStore | None = None
        self.has_target_identity = False
        self.tracker_preset = "default"
        self._identity_requests: list[Future[Identity | None]] = []
        self.latest = StatusUpdate(Status())
        self.status_updates = EventEmitter[StatusUpdate]()
        self.subject_events = EventEmitter[dict[str, Any]]()
        self.visit_events = EventEmitter[VisitEvent]()
        self.is_visit_open = False
        self.on_pause: Callable[[], None] = lambda: None
        self.get_panorama: Callable[[], Panorama | None] = lambda: None
        self.objects_requested_s = -math.inf  # when a page last requested all detections
        # Seeded from the wall clock, so that sequence numbers increase across a restart.
        self._sequence = CommandSequence(round(1000 * time.time()))
        self._queue = CommandQueue()
        self._lock = threading.Lock()

    @property
    def last_command(self) -> LastCommand:
        return self._sequence.last

    def publish_status(self, update: StatusUpdate) -> None:
        """Publish `update`. It and `zone_map` must reflect every command dequeued so far."""
        with self._lock:
            self.latest = update
            self._queue.mark_published()
        self.status_updates.emit(update)

    def publish_visit(self, event: VisitEvent) -> None:
        self.is_visit_open = event.event_type == "start"
        self.visit_events.emit(event)

    def request_identity(self) -> Future[Identity | None]:
        """Ask the frame loop for the subject's identity, which is None if there is no subject."""
        future = Future[Identity | None]()
        with self._lock:
            self._identity_requests.append(future)
        return future

    def serve_identity_requests(self, export_identity: Callable[[], Identity | None]) -> None:
        with self._lock:
            futures, self._identity_requests = self._identity_requests, []
        for future in futures:
            if future.set_running_or_notify_cancel():
                future.set_result(export_identity())

    def submit_command(self, queued: QueuedCommand) -> int:
        """Validate and enqueue a command, and return its sequence number. Raises if invalid."""
        command = queued.command
        if command.do == "follow-identity" and not queued.identity:
            raise FollowcamError("Identities are personal data, and are available only over HTTP.")
        check_identity_supported(self.tracker_preset, queued.identity)
        with self._lock:
            now_s = time.monotonic()
            status = _predict_status(self.latest.status, self._queue.pending)
            if command.do == "toggle":
                command = OperatorCommand(
                    do="resume" if status.is_paused else "pause", client=command.client
                )
            self._validate_command(command, status)
            # Use the status's clock, so that a stalled loop does not make the command stale.
            self._sequence.check_command(command, status.clock_s or now_s)
            self._queue.add(queued._replace(command=command), now_s)
            self._sequence.record_command(command)
            number = self.last_command.number
        if command.do == "pause":
            self.on_pause()
        return number

    def _validate_command(self, command: OperatorCommand, status: Status) -> None:
        capture = self.latest.capture
        if command.do not in SELECTION_COMMANDS:
            self._validate_gimbal_command(command)
        if not command.is_time_sensitive:
            return
        if capture is None or "camera" in status.faults:
            raise FollowcamError("The camera is delivering no frames. Try again when it does.")
        if command.saves_current_view:
            _check_pose_available(status)
        if command.zoom and not status.actuator.has_zoom:
            raise FollowcamError("This head has no zoom.")
        if command.do == "undo" and not status.can_undo:
            raise FollowcamError("It is too late to undo that. Choose again.")
        # `auto` also returns to target.identity, or releases a subject who has not been seen.
        needs_class = command.do == "auto" and not (self.has_target_identity or status.awaited)
        if needs_class and not self.labels:
            raise FollowcamError("Choosing needs the detector. Run `followcam model build`.")
        if needs_class and not self._has_class(status):
            raise FollowcamError(
                "It has no class to look for. Tap someone, or fill in Follow under Settings "
                "(target.class)."
            )
        if command.label and not self.labels:
            raise FollowcamError(
                "There is no detector. Run `followcam model build`, or give a box."
            )
        resolve_labels([command.label] if command.label else [], self.labels)
        if command.box:
            check_box(Box(*command.box), capture.raw_image.planes[0])
        if command.point and not capture.raw_image.bounds.contains(command.point):
            width, height = capture.raw_image.bounds.size
            raise FollowcamError(f"point {command.point} is outside the {width}x{height} image.")

    def _has_class(self, status: Status) -> bool:
        """Whether `auto` has a class: the subject's, one being acquired, or target.class."""
        if status.label or status.state == "acquiring" or self.preferences is None:
            return True
        return bool(self.preferences.values["target.class"])

    def _validate_gimbal_command(self, command: OperatorCommand) -> None:
        if self.zone_map is None:
            raise FollowcamError("There is no head to move. Add a `gimbal` section to the config.")
        if command.do == "calibrate" and not self.has_motors:
            raise FollowcamError("A digital head needs no calibration.")
        zone_map = self._queue.predict_zone_map(self.zone_map)
        if command.is_edit:
            command.apply_edit(zone_map, Preset())
        elif command.do == "preset":
            zone_map.get_preset(str(command.name))

    @property
    def pending_pause(self) -> bool | None:
        """The pause state after the queued commands, or None if they do not change it."""
        with self._lock:
            return self._queue.paused_after

    def dequeue_commands(self, now_s: float) -> tuple[tuple[QueuedCommand, ...], list[str]]:
        """Return the queued commands, and the names of those that have expired."""
        with self._lock:
            return self._queue.drain_commands(now_s)


def _predict_status(status: Status, pending: list[OperatorCommand]) -> Status:
    """Return `status` with the effects of `pending` on the fields that validation reads."""
    for command in pending:
        if command.do in SELECTION_COMMANDS:
            status = status._replace(
                can_undo=command.do != "undo", label=command.label or status.label
            )
        if command.do == "calibrate":
            status = status._replace(state="calibrating")
        if command.paused_after is not None:  # such a command also aborts a calibration
            state = "waiting" if status.state == "calibrating" else status.state
            status = status._replace(is_paused=command.paused_after, state=state)
    return status


def _check_pose_available(status: Status) -> None:
    """Raise unless the gimbal's current pose is reliable enough to save as a preset."""
    if status.state == "calibrating":
        raise FollowcamError("The head is being calibrated. Save its position afterwards.")
    if not status.is_connected:
        raise FollowcamError("The head is not connected. Save its position when it is.")
    if not status.actuator.is_pose_confident:
        raise FollowcamError(
            "The head is not sure where it points. Save its position when it has relocalized."
        )
