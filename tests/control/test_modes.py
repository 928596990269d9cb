"""The priorities of the mode machine's transition function."""

import pytest

from firmware_app.control.modes import Mode, ModeMachine, Setpoint
from firmware_app.control.settings import LossSettings, Preset
from firmware_app.control.shot import Shot

SHOT = Shot((0, 0), (0.5, 0.5), None, 0, 0, 0)
MANUAL, SCAN, ZONE, IDLE = (Preset(pan_deg=pan_deg) for pan_deg in range(4))


def select_mode(conditions, now_s):
    """The mode and goal at `now_s`, if the space-separated `conditions` began at time 0."""
    names = conditions.split()
    modes = ModeMachine(LossSettings(), is_paused=False)
    modes.set_paused("paused" in names, (Mode.AIM, MANUAL) if "goal" in names else None)
    modes.is_calibrating = "calibrating" in names
    if "nudged" in names:
        modes.start_nudge(0, 1, 0, 0)
    shot = SHOT if "tracking" in names else None
    zone_preset = ZONE if "zone" in names else None
    modes.update_setpoint(Setpoint(0, 0.1, shot, zone_preset, "lost" in names, idle_preset=IDLE))
    modes.update_mode(
        now_s,
        is_inhibited="inhibited" in names,
        is_probing="probing" in names,
        plan_relocalization=lambda: SCAN if "uncertain" in names else None,
    )
    return modes.mode, modes.goal


@pytest.mark.parametrize(
    ("conditions", "now_s", "expected_mode", "expected_goal"),
    [
        ("calibrating inhibited nudged uncertain paused goal", 0, Mode.CALIBRATE, None),
        ("inhibited probing nudged uncertain paused goal", 0, Mode.STOPPED, None),
        ("nudged uncertain paused goal", 0, Mode.NUDGE, None),
        ("nudged paused", 1, Mode.HOLD, None),
        ("probing uncertain lost", 0, Mode.NUDGE, None),
        ("uncertain paused goal tracking", 0, Mode.RELOCALIZE, SCAN),
        ("uncertain lost", 0, Mode.RELOCALIZE, SCAN),
        ("uncertain paused", 0, Mode.HOLD, None),
        ("uncertain tracking", 0, Mode.FOLLOW, None),
        ("paused goal tracking zone", 0, Mode.AIM, MANUAL),
        ("paused tracking", 0, Mode.HOLD, None),
        ("paused lost", 60, Mode.HOLD, None),
        ("tracking zone", 0, Mode.PRESET, ZONE),
        ("lost", 0, Mode.COAST, None),
        ("lost", 1, Mode.HOLD, None),
        ("lost", 60, Mode.HOME, IDLE),
        ("", 60, Mode.HOLD, None),
    ],
)
def test_highest_priority_condition_selects_mode(conditions, now_s, expected_mode, expected_goal):
    assert select_mode(conditions, now_s) == (expected_mode, expected_goal)
