"""The operator's selection of a subject: the pending box, tap or identity, and its undo."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from firmware_app.association.frames import RegisteredFrame, extend_history
from firmware_app.association.identity import Identity
from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import MIN_SCORE
from firmware_app.geometry import Box, Pair
from firmware_app.tracking.validation import check_box

_UNDO_S = 10.0
_TAP_FRACTION = 0.15  # of the image's side: the box for a tap on nothing that is detected
Selection = Box | Pair | Identity
Subject = TypeVar("Subject")


@dataclass
class UndoState(Generic[Subject]):
    """The state before a selection. Its subject must be tracked for as long as it is stored."""

    subject: Subject | None
    labels: tuple[str, ...]
    is_chosen: bool


class OperatorSelection(Generic[Subject]):
    """Holds a selection until a target manager resolves it to a `Subject`."""

    def __init__(self, initial: Selection | None) -> None:
        self.pending = initial
        self.history: list[RegisteredFrame] = []  # from the frame that `pending` refers to
        # Undo restores the last entry. The one before it is kept only until the latest selection
        # is resolved, in case that repeats the previous selection.
        self.undo_stack: list[UndoState[Subject]] = []
        self._undo_deadline_s = 0.0

    def begin_selection(
        self, history: list[RegisteredFrame], pending: Selection | None, state: UndoState[Subject]
    ) -> None:
        """`pending` is None for selection by rule. `state` is what an undo restores."""
        if state.subject or not self.undo_stack:  # otherwise the last selection is unresolved
            self.undo_stack = [*self.undo_stack[-1:], state]
        self._undo_deadline_s = history[-1].time_s + _UNDO_S
        self.pending, self.history = pending, history

    def add_frame(self, frame: RegisteredFrame) -> None:
        """Call this on every frame."""
        if isinstance(self.pending, Box) and not self.history:  # from the settings
            check_box(self.pending, frame.image)
        if self.pending:
            extend_history(self.history, frame)
        if frame.time_s > self._undo_deadline_s:
            self.undo_stack = []

    def resolve_tap(
        self, detections: list[Detection], labels: tuple[str, ...]
    ) -> tuple[Box, Detection | None]:
        """The smallest detection at the pending point, preferably of `labels`, or else a square."""
        point = cast(Pair, self.pending)
        tapped = [d for d in detections if d.box.contains(point) and d.score > MIN_SCORE]
        best = min(tapped, key=lambda d: (d.label not in labels, d.box.area), default=None)
        square = Box.from_centre(point, (_TAP_FRACTION * self.history[0].bounds.side,) * 2)
        return best.box if best else square, best

    def end_selection(self, is_same_subject: Callable[[Subject], bool]) -> bool:
        """Call this for every new subject. Returns whether the operator selected it."""
        is_chosen = self.pending is not None
        if len(self.undo_stack) > 1:
            state = self.undo_stack[-1]
            is_repeat = state.subject and is_same_subject(state.subject)
            del self.undo_stack[-1 if is_repeat and state.is_chosen == is_chosen else 0]
        self.pending, self.history = None, []
        return is_chosen

    def pop_undo_state(self) -> UndoState[Subject] | None:
        """The state to restore, if there is one. That cancels a pending selection."""
        if not self.undo_stack:
            return None
        state = self.undo_stack[-1]
        self.pending, self.history, self.undo_stack = None, [], []
        return state
