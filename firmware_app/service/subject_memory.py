"""Remembers the operator's selection, so that it outlasts a restart or a new target manager."""

import hashlib
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from firmware_app.association.identity import Identity
from firmware_app.association.target_tracker import TargetTracker
from firmware_app.framing.commands import QueuedCommand
from firmware_app.framing.manager_factory import AnyTargetManager, is_paper_preset
from firmware_app.settings import Settings
from firmware_app.storage.identity_file import encode_identity
from firmware_app.storage.identity_store import RememberedSubject

# The gallery fills within seconds and then changes slowly, so saves back off to spare an SD card.
_MIN_SAVE_INTERVAL_S = 3.0
_MAX_SAVE_INTERVAL_S = 600.0
_BACKOFF_FACTOR = 3


def compute_settings_digest(settings: Settings, identity: Identity | None) -> str:
    """A digest of the settings that say whom to follow. A change ends the operator's selection."""
    content = encode_identity(identity) if identity else b""
    values = settings.target.classes, settings.target.box, is_paper_preset(settings.tracker.preset)
    return hashlib.sha256(repr(values).encode() + content).hexdigest()


class _Origin(NamedTuple):
    """How a target was selected."""

    is_configured: bool = True  # by the settings, which a restart applies again
    identity: Identity | None = None


class SubjectMemory:
    """Only the frame loop calls it, or the main thread between two loops."""

    def __init__(self) -> None:
        self._save: Callable[[RememberedSubject], None] = lambda _: None
        self._saved = RememberedSubject()
        self._digest = ""
        self._target: TargetTracker | None = None  # the latest, if it was chosen
        self._origin = _Origin()  # of that, or of the pending selection
        self._origins = WeakKeyDictionary[TargetTracker, _Origin]()  # for undo
        self._interval_s = _MIN_SAVE_INTERVAL_S
        self._save_due_s = math.inf

    def connect_file(
        self, save: Callable[[RememberedSubject], None], stored: RememberedSubject | None
    ) -> None:
        """`save` must not block. `stored` is the file's content, given only at startup."""
        self._save = save
        if stored and stored.identity:
            self._saved, self._digest = stored, stored.settings_digest
            self._origin = _Origin(False, stored.identity)

    @property
    def awaited(self) -> str | None:
        """The source of an identity that has not been seen since it was selected."""
        if self._target is None or self._target.has_been_held:
            return None
        return "remembered" if self._origins[self._target].identity else "configured"

    def matches_settings(self, digest: str) -> bool:
        return digest == self._digest

    def hand_over_subject(self, digest: str) -> Identity | None:
        """Return the initial selection for a new target manager, if it is not the settings'."""
        identity = self._export_identity() if self.matches_settings(digest) else None
        self._origin = _Origin(self._origin.is_configured or identity is None, identity)
        self._digest, self._target = digest, None
        if identity is None:
            self._save_identity(None)
        return identity

    def observe_frame(
        self, manager: AnyTargetManager, commands: Iterable[QueuedCommand], now_s: float
    ) -> None:
        """Call this after each step, with that step's commands."""
        for queued in commands:
            if queued.command.do in ("follow", "follow-identity", "auto"):
                self._origin = _Origin(queued.command.do == "auto", queued.identity)
        if not manager.is_chosen:
            self._target, self._origin = None, _Origin()
            self._save_identity(None)
        elif target := manager.target:  # otherwise a tap awaits the detector
            self._origin = self._origins.setdefault(target, self._origin)
            if target is not self._target:
                self._target, self._interval_s = target, _MIN_SAVE_INTERVAL_S
            elif now_s < self._save_due_s or target.state != "tracking":
                return
            self._save_due_s = now_s + self._interval_s
            self._interval_s = min(_BACKOFF_FACTOR * self._interval_s, _MAX_SAVE_INTERVAL_S)
            self.save_subject()

    def save_subject(self) -> None:
        self._save_identity(None if self._origin.is_configured else self._export_identity())

    def _export_identity(self) -> Identity | None:
        if self._target and self._target.has_been_held:
            return self._target.export_identity()
        return self._origin.identity

    def _save_identity(self, identity: Identity | None) -> None:
        if identity is not self._saved.identity:
            self._saved = RememberedSubject(identity=identity, settings_digest=self._digest)
            self._save(self._saved)
