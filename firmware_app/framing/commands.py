"""Operator commands from the page, the command line or MQTT: their schema, order and queue."""

import contextlib
from typing import Literal, NamedTuple, get_args

from pydantic import Field, model_validator

from firmware_app.association.identity import Identity
from firmware_app.config.section import NormalizedKey, Section, validate_section
from firmware_app.control.settings import Preset
from firmware_app.errors import FollowcamError
from firmware_app.framing.settings import BoxNumbers, Zone
from firmware_app.framing.zone_map import ZoneMap

_MAX_QUEUE_LENGTH = 32
_QUEUE_TIMEOUT_S = 5.0
_MAX_CLOCK_AGE_S = 3.0
_PAUSED_AFTER = dict.fromkeys(("pause", "home", "preset", "aim", "nudge"), True)
_PAUSED_AFTER |= dict.fromkeys(("resume", "follow", "follow-identity", "auto"), False)
_Selection = Literal["follow", "follow-identity", "auto", "undo"]
_Motion = Literal["pause", "resume", "toggle", "home", "preset", "aim", "nudge", "calibrate"]
_Edit = Literal["set-home", "set-preset", "delete-preset", "set-zone", "delete-zone"]
SELECTION_COMMANDS = get_args(_Selection)
_MOTION_COMMANDS = get_args(_Motion)


class OperatorCommand(Section):
    """A validated command. The field names are the JSON keys of HTTP and MQTT."""

    do: Literal[_Selection, _Motion, _Edit]
    name: NormalizedKey | None = None  # of a preset or a zone
    preset: Preset | None = None  # the goal of `aim`, or what to save instead of the current view
    zone: Zone | None = None
    box: BoxNumbers | None = None
    point: tuple[float, float] | None = None
    label: str | None = Field(default=None, alias="class", max_length=100)
    frame: int | None = None  # in which the box or point was chosen; None for the latest
    right: float = Field(default=0, ge=-1, le=1)
    up: float = Field(default=0, ge=-1, le=1)
    zoom: int = Field(default=0, ge=-1, le=1)
    clock_s: float | None = None  # of the latest status that its sender had received
    after: int | None = None  # the number of the last command that its sender knew of
    client: str | None = Field(default=None, max_length=40)  # a sender's ID; see CommandSequence

    @model_validator(mode="after")
    def _check_required_fields(self) -> "OperatorCommand":
        if self.do == "follow" and not (self.box or self.point or self.label):
            raise ValueError("give a box, a point or a class with `follow`")
        if self.do.endswith(("preset", "zone")) and not self.name:
            raise ValueError(f"give a `name` with `{self.do}`")
        if self.do == "aim" and not self.preset:
            raise ValueError("give a `preset` with `aim`")
        if self.do == "set-zone" and not self.zone:
            raise ValueError("give a `zone` with `set-zone`")
        return self

    @property
    def is_edit(self) -> bool:
        """Whether it saves or deletes a preset or a zone, which causes no move."""
        return self.do in get_args(_Edit)

    @property
    def saves_current_view(self) -> bool:
        return self.do in ("set-home", "set-preset") and not self.preset

    @property
    def is_time_sensitive(self) -> bool:
        """Whether its effect depends on the current view, so that it expires in the queue."""
        changes_only_pause = self.do in ("pause", "resume", "toggle")
        return self.saves_current_view or not (self.is_edit or changes_only_pause)

    def apply_edit(self, zone_map: ZoneMap, current_view: Preset) -> ZoneMap:
        kind = "zones" if "zone" in self.do else "presets"
        entry = self.zone if kind == "zones" else self.preset or current_view
        name = "home" if self.do == "set-home" else str(self.name)
        return zone_map.replace_entry(kind, name, None if "delete" in self.do else entry)

    @property
    def paused_after(self) -> bool | None:
        """The pause state that it sets; None if it sets none."""
        return _PAUSED_AFTER.get(self.do)


def parse_command(fields: object) -> OperatorCommand:
    return validate_section(OperatorCommand, fields)


class LastCommand(NamedTuple):
    """The status's `order`, by which each operator learns of the others' commands."""

    number: int
    do: str | None = None
    name: str | None = None


class CommandSequence:
    """Numbers commands, and detects those sent in ignorance of another sender's.

    Commands have the same sender if they have the same `client`. Without a `client`, only a
    repetition of the same command does.
    """

    def __init__(self, number: int) -> None:
        self.last = LastCommand(number)
        self._sender: object = None  # of the last command
        self._foreign_number = number  # of the last command from any other sender

    @staticmethod
    def _identify_sender(command: OperatorCommand) -> object:
        direction = ((axis > 0) - (axis < 0) for axis in (command.right, command.up, command.zoom))
        return command.client or (command.do, *direction)

    def check_command(self, command: OperatorCommand, clock_s: float) -> None:
        """Raises if `command` is out of date at the status's `clock_s`. A pause never is."""
        age_s = 0 if command.clock_s is None else clock_s - command.clock_s
        if command.do != "pause" and age_s > _MAX_CLOCK_AGE_S:
            raise FollowcamError(
                f"`{command.do}` was not done: its clock_s is {age_s:.1f} s old "
                f"(limit {_MAX_CLOCK_AGE_S:g} s). Try again."
            )
        is_same_sender = self._identify_sender(command) == self._sender
        required_number = self._foreign_number if is_same_sender else self.last.number
        is_conflict = command.after is not None and command.after < required_number
        if is_conflict and command.do in ("resume", "nudge"):
            raise FollowcamError(
                f"Someone else has just sent `{self.last.do}`, so `{command.do}` was not done."
            )

    def record_command(self, command: OperatorCommand) -> None:
        """An edit, or a held nudge's repetition, takes no new number."""
        if command.is_edit:
            return
        sender = self._identify_sender(command)
        if sender != self._sender:
            self._sender = sender
            self._foreign_number = self.last.number
        elif command.do == self.last.do == "nudge" and command.after is not None:
            return
        self.last = LastCommand(self.last.number + 1, command.do, command.name)


class DisplayedFrame(NamedTuple):
    """A frame as it was sent to a viewer."""

    jpeg: bytes
    time_s: float


class QueuedCommand(NamedTuple):
    """A command, with the frame in which its box or point was chosen and some later ones."""

    command: OperatorCommand
    displayed_frames: tuple[DisplayedFrame, ...] = ()
    identity: Identity | None = None  # not in `command`, which is logged and published


class CommandQueue:
    """Holds accepted commands until the next frame. It is bounded, but never rejects a pause."""

    def __init__(self) -> None:
        self._entries: list[tuple[QueuedCommand, float]] = []  # with their arrival times
        self._unpublished: list[OperatorCommand] = []  # drained, but not yet reflected in a status

    def add(self, queued: QueuedCommand, now_s: float) -> None:
        """A pause cancels the queued moves. A repeat of the latest command replaces it."""
        command = queued.command
        entries = self._entries
        last = entries[-1][0].command if entries else None
        if command.do == "pause":
            entries[:] = [entry for entry in entries if entry[0].command.do not in _MOTION_COMMANDS]
        elif last and (last.do, last.name) == (command.do, command.name):
            entries.pop()
        elif len(entries) >= _MAX_QUEUE_LENGTH:
            raise FollowcamError(
                f"Too many commands are queued (limit {_MAX_QUEUE_LENGTH}). Try again in a moment."
            )
        entries.append((queued, now_s))

    @property
    def paused_after(self) -> bool | None:
        """The pause state once the queued commands have run; None if none of them sets it."""
        states = (queued.command.paused_after for queued, _ in reversed(self._entries))
        return next((state for state in states if state is not None), None)

    @property
    def pending(self) -> list[OperatorCommand]:
        """The commands that no published status reflects yet."""
        return [*self._unpublished, *(queued.command for queued, _ in self._entries)]

    def mark_published(self) -> None:
        """Record that the latest status reflects every drained command."""
        self._unpublished = []

    def predict_zone_map(self, zone_map: ZoneMap) -> ZoneMap:
        """`zone_map` after the pending edits. Applying an edit twice is harmless."""
        for command in self.pending:
            with contextlib.suppress(FollowcamError):
                zone_map = command.apply_edit(zone_map, Preset()) if command.is_edit else zone_map
        return zone_map

    def drain_commands(self, now_s: float) -> tuple[tuple[QueuedCommand, ...], list[str]]:
        """The commands to execute, and the names of expired ones, which only pause or resume."""
        commands = []
        expired = list[str]()
        for queued, arrival_s in self._entries:
            command = queued.command
            if not command.is_time_sensitive or now_s - arrival_s <= _QUEUE_TIMEOUT_S:
                commands.append(queued)
                continue
            expired.append(command.do)
            if command.paused_after is not None:
                substitute = OperatorCommand(do="pause" if command.paused_after else "resume")
                commands.append(QueuedCommand(substitute))
        self._entries = []
        self._unpublished += (queued.command for queued in commands)
        return tuple(commands), expired
