"""Applies an operator's command to the target manager, the shot planner or the actuator."""

import contextlib
from collections.abc import Callable

from firmware_app.camera.files import Frame
from firmware_app.control.actuator import Actuator
from firmware_app.control.modes import Mode
from firmware_app.control.settings import Preset
from firmware_app.detection.labels import resolve_labels
from firmware_app.errors import FollowcamError
from firmware_app.framing.commands import OperatorCommand, QueuedCommand
from firmware_app.framing.manager_factory import AnyTargetManager
from firmware_app.framing.shot_planner import ShotPlanner
from firmware_app.geometry import Box
from firmware_app.images import from_jpeg


def execute_selection(
    queued: QueuedCommand,
    manager: AnyTargetManager,
    frame: Frame,
    known_labels: tuple[str, ...],
    to_frame_box: Callable[[Box], Box],
) -> None:
    """The part of a command that selects the subject. Its coordinates are the source's."""
    command = queued.command
    if command.do == "undo":
        manager.undo_selection()
    elif command.do in ("follow", "follow-identity", "auto"):
        frames = [Frame(from_jpeg(jpeg), time_s) for jpeg, time_s in queued.displayed_frames]
        labels = resolve_labels([command.label], known_labels) if command.label else ()
        box = command.box and to_frame_box(Box(*command.box))
        point = command.point and to_frame_box(Box(*command.point, 0, 0))[:2]
        manager.select_target(frames or [frame], box or point or queued.identity, labels)


def execute_motion(
    command: OperatorCommand, planner: ShotPlanner, actuator: Actuator, now_s: float
) -> None:
    """The part of a command that moves or pauses the actuator, or edits presets and zones."""
    if actuator.kind is None or command.do == "undo":
        return
    if command.is_edit:
        current = actuator.get_current_preset()
        if current or not command.saves_current_view:
            with contextlib.suppress(FollowcamError):  # a reload may have made it invalid
                planner.zone_map = command.apply_edit(planner.zone_map, current or Preset())
        return
    actuator.abort_calibration(None)
    if command.do == "calibrate":
        actuator.start_calibration(now_s)
        return
    # Manual commands pause tracking until resume.
    name = {"home": "home", "preset": command.name}.get(command.do)
    preset = command.preset if command.do == "aim" else planner.zone_map.presets.get(name or "")
    manual_goal = (Mode(command.do), preset) if preset else None
    actuator.set_paused(command.paused_after is True, manual_goal)
    if command.do == "nudge":
        actuator.modes.start_nudge(now_s, command.right, command.up, command.zoom)
