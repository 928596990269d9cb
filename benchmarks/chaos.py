"""Injects random faults into a real daemon, and checks its travel limits and its pose estimate.

The gimbal is a Pelco-D without feedback, unless another is named. The subject walks past both
limits, so that they are exercised continually.
"""

import contextlib
import math
import random
import signal
import socket
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import click

from testing.daemon_harness import DaemonHarness
from testing.scenes import create_small_spec

MAX_STOP_LATENCY_S = 0.5
LIMITS_DEG = (30, 15)
MAX_OVERTRAVEL_DEG = 3.0
SETTLE_S = 5.0
MAX_POSE_ERROR_DEG = 2.0
_BRAKING_S = 0.5  # for a gimbal to receive and execute a stop
_MOTION_TIMEOUT_S = 2.0


class ChaosResult(NamedTuple):
    counts: Counter
    failures: list[str]
    overtravel_deg: float
    moving_count: int
    errors_deg: list[float]


class LimitMonitor:
    """Measures true overtravel. A gimbal pushed past a limit may return, but go no further."""

    def __init__(self, harness: DaemonHarness) -> None:
        self._mechanics = harness.rig.mechanics
        self._closing = threading.Event()
        self._suspended_until_s = 0.0
        self._allowed_deg = [0.0, 0.0]
        self.overtravel_deg = 0.0
        threading.Thread(target=self._run, daemon=True).start()

    def suspend_check(self, duration_s: float) -> None:
        """The gimbal receives no commands for `duration_s`, or is being moved externally."""
        self._suspended_until_s = time.monotonic() + duration_s + _BRAKING_S

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        while not self._closing.wait(0.005):
            orientation_deg = self._mechanics.view_deg
            for axis, limit_deg in enumerate(LIMITS_DEG):
                excess_deg = max(abs(orientation_deg[axis]) - limit_deg, 0)
                is_suspended = time.monotonic() < self._suspended_until_s
                if is_suspended or excess_deg < self._allowed_deg[axis]:
                    self._allowed_deg[axis] = excess_deg
                self.overtravel_deg = max(self.overtravel_deg, excess_deg - self._allowed_deg[axis])


class Testbed(NamedTuple):
    harness: DaemonHarness
    rng: random.Random
    monitor: LimitMonitor
    max_duration_s: float

    def sample_duration_s(self) -> float:
        """Half of the faults are shorter than 0.4 s."""
        return self.rng.uniform(0.05, self.rng.choice([0.4, self.max_duration_s]))


def _create_camera_fault(mode: str):
    def inject_fault(testbed: Testbed) -> bool:
        harness = testbed.harness
        harness.camera.mode = mode
        since_s = time.monotonic()
        until_s = since_s + testbed.sample_duration_s()
        # A frozen image resembles a static scene until a degree of rotation is commanded.
        min_deg_s = 4 * (mode == "frozen")
        longest_s = 0.0
        while (now_s := time.monotonic()) < until_s:
            is_moving = any(
                abs(m.commanded_deg_s) > min_deg_s for m in harness.rig.mechanics.motors
            )
            since_s = since_s if is_moving else now_s
            longest_s = max(
                longest_s, now_s - since_s - harness.rig.spec.motor_spec.command_delay_s
            )
            time.sleep(0.005)
        harness.camera.mode = "live"
        return longest_s < MAX_STOP_LATENCY_S

    return inject_fault


def _unplug_port(testbed: Testbed) -> bool:
    testbed.harness.unplug()
    time.sleep(testbed.sample_duration_s())
    testbed.harness.plug_in()
    return True


def _drop_commands(testbed: Testbed) -> bool:
    duration_s = testbed.sample_duration_s()
    testbed.harness.live.unresponsive_until_s = time.monotonic() + duration_s
    testbed.monitor.suspend_check(duration_s)
    time.sleep(duration_s)
    return True


def _jam_motors(testbed: Testbed) -> bool:
    testbed.harness.rig.mechanics.jammed = True
    time.sleep(testbed.sample_duration_s())
    testbed.harness.rig.mechanics.jammed = False
    return True


def _toggle_power(testbed: Testbed) -> bool:
    """The gimbal restarts at the wide end, and homes itself."""
    rig = testbed.harness.rig
    rig.firmware.set_power(False)
    time.sleep(testbed.sample_duration_s())
    rig.firmware.set_power(True)
    rig.mechanics.zoom = 1.0
    rig.mechanics.start_homing(homing_s := 1.5)
    testbed.monitor.suspend_check(homing_s)
    time.sleep(homing_s)
    return True


def _displace_gimbal(testbed: Testbed) -> bool:
    """Between two frames, or gradually over 0.3 s."""
    step_count = testbed.rng.choice([1, 30])
    offset_deg = (testbed.rng.uniform(-30, 30), testbed.rng.uniform(-8, 8))
    for _ in range(step_count):
        testbed.monitor.suspend_check(0.1)
        for motor, deg in zip(testbed.harness.rig.mechanics.motors, offset_deg, strict=True):
            motor.displace_shaft(deg / step_count)
        time.sleep(0.01)
    return True


def _change_zoom(testbed: Testbed) -> bool:
    """To a factor of up to 3, by operator commands or by a remote control."""
    mechanics = testbed.harness.rig.mechanics
    is_commanded = testbed.rng.random() < 0.5
    factor = testbed.rng.choice([1.01, 1.01, testbed.rng.uniform(1.3, 3)])
    direction = 1 if factor > mechanics.zoom else -1
    until_s = time.monotonic() + 4
    while direction * (factor - mechanics.zoom) > 0 and time.monotonic() < until_s:
        if is_commanded:
            testbed.harness.send_command("nudge", zoom=direction)
        else:
            mechanics.zoom *= 1.01**direction
        time.sleep(0.02)
    return testbed.harness.send_command("resume") == 200


def _send_line_noise(testbed: Testbed) -> bool:
    with contextlib.suppress(BlockingIOError):  # nobody is reading
        testbed.harness.live.endpoint.send(testbed.rng.randbytes(testbed.rng.randrange(2000)))
    return True


def _send_web_noise(testbed: Testbed) -> bool:
    with socket.create_connection(("127.0.0.1", testbed.harness.web_port)) as web:
        web.sendall(testbed.rng.randbytes(300))
    return True


def _send_command(testbed: Testbed) -> bool:
    name = testbed.rng.choice(["pause", "home", "nudge", "calibrate"])
    testbed.harness.send_command(
        name, **({"right": testbed.rng.uniform(-1, 1)} if name == "nudge" else {})
    )
    time.sleep(testbed.sample_duration_s())
    return testbed.harness.send_command("resume") == 200


def _reload_settings(testbed: Testbed) -> bool:
    harness = testbed.harness
    line_count = harness.log.count("settings")
    harness.settings["framing"] = {"dead_zone": testbed.rng.choice([0, 0.02, "wrong"])}
    harness.write_config()
    harness.process.send_signal(signal.SIGHUP)
    harness.wait_until(lambda: harness.log.count("settings") > line_count, 10)
    harness.settings["framing"] = {"dead_zone": 0}
    harness.write_config()
    return True


def _restart_daemon(testbed: Testbed) -> bool:
    """In half of the cases, the gimbal is displaced meanwhile."""
    harness = testbed.harness
    number = testbed.rng.choice([signal.SIGKILL, signal.SIGABRT, signal.SIGTERM])
    harness.process.send_signal(number)
    harness.process.wait(10)
    if number != signal.SIGTERM:
        harness.run_cli("stop")
    time.sleep(0.05)
    has_stopped = not harness.is_moving
    if testbed.rng.random() < 0.5:
        _displace_gimbal(testbed)
    harness.start().wait_until(lambda: harness.status["frame"])
    return has_stopped


def _suspend_daemon(testbed: Testbed) -> bool:
    harness = testbed.harness
    harness.process.send_signal(signal.SIGSTOP)
    time.sleep(MAX_STOP_LATENCY_S + harness.rig.spec.motor_spec.command_delay_s)
    has_stopped = not harness.is_moving
    time.sleep(testbed.sample_duration_s())
    harness.process.send_signal(signal.SIGCONT)
    return has_stopped


FAULTS = {
    **{
        f"camera {mode}": (_create_camera_fault(mode), weight)
        for mode, weight in (("stalled", 6), ("frozen", 6), ("garbled", 4), ("down", 4))
    },
    "port unplugged": (_unplug_port, 4),
    "bytes lost": (_drop_commands, 12),
    "head jammed": (_jam_motors, 8),
    "power cycle": (_toggle_power, 8),
    "displacement": (_displace_gimbal, 10),
    "zoom": (_change_zoom, 10),
    "line noise": (_send_line_noise, 2),
    "web noise": (_send_web_noise, 2),
    "command": (_send_command, 8),
    "reload": (_reload_settings, 5),
    "suspended": (_suspend_daemon, 4),
    "restart": (_restart_daemon, 8),
}


def _compute_subject_deg(time_s: float):
    return 36 * math.sin(0.4 * time_s), 8 * math.sin(0.23 * time_s)


def _resume_tracking(harness: DaemonHarness) -> None:
    """Waits for new frames, which shows that nothing hangs, and then briefly for a rotation."""
    first = harness.wait_until(lambda: harness.status["frame"], 60)
    harness.wait_until(lambda: harness.status["frame"] not in (0, first), 15)
    rig = harness.rig
    until_s = time.monotonic() + _MOTION_TIMEOUT_S
    if harness.status["state"] != "tracking" or rig.error_deg > 10:
        # An operator would select the subject, or pan towards it.
        harness.send_command("resume")
        frame_time_s = rig.to_scene_time_s(rig.mechanics.time_s) - 0.1
        box = rig.scene.get_subject_box(rig.view, frame_time_s)
        if box and 0 < box.centre[0] < 320 and 0 < box.centre[1] < 240:
            harness.send_command("follow", box=box)
        else:
            harness.send_command(
                "nudge",
                right=math.copysign(
                    1, _compute_subject_deg(frame_time_s)[0] - rig.view.orientation_deg[0]
                ),
            )
    while not harness.is_moving and time.monotonic() < until_s:
        time.sleep(0.01)


def _measure_pose_error_deg(harness: DaemonHarness) -> float:
    """At the moment of a new status, whether or not the gimbal is moving."""
    frame = harness.status["frame"]
    status = harness.wait_until(lambda: (now := harness.status)["frame"] != frame and now)
    return math.dist(status["pose_deg"], harness.rig.mechanics.view_deg)


def run_chaos(
    directory: Path,
    fault_count: int,
    seed: int,
    is_calibrated: bool = True,
    protocol: str = "pelco-d",
    max_duration_s: float = 5.0,
) -> ChaosResult:
    rng = random.Random(seed)
    counts = Counter()
    failures = []
    errors_deg = []
    moving_count = 0
    spec = create_small_spec(protocol=protocol, silent=protocol == "pelco-d")
    harness = DaemonHarness(
        directory, _compute_subject_deg, spec, record={"video": "always", "quota_mb": 5}
    )
    testbed = Testbed(harness, rng, LimitMonitor(harness), max_duration_s)
    try:
        for name, deg in zip(("pan", "tilt"), LIMITS_DEG, strict=True):
            harness.settings["gimbal"][f"{name}_limits_deg"] = [-deg, deg]
        harness.write_config()
        if is_calibrated:
            harness.rig.scene.figures[0].path = lambda _: (0, 0)
            harness.run_cli("calibrate").check_returncode()
            harness.rig.scene.figures[0].path = _compute_subject_deg
            harness.rig.scene_start_s = math.inf
        harness.start().wait_until_panning()
        for index, name in enumerate(
            rng.choices(list(FAULTS), [weight for _, weight in FAULTS.values()], k=fault_count)
        ):
            counts[name] += 1
            moving_count += harness.is_moving
            context = f"fault {index}, {name}"
            overtravel_deg = testbed.monitor.overtravel_deg
            if not FAULTS[name][0](testbed):
                failures.append(f"{context}: the head was not stopped")
            settled_s = time.monotonic() + SETTLE_S
            _resume_tracking(harness)
            time.sleep(max(settled_s - time.monotonic(), 0))
            errors_deg.append(_measure_pose_error_deg(harness))
            if errors_deg[-1] > MAX_POSE_ERROR_DEG:
                ground_truth = (
                    f"{harness.rig.view.orientation_deg} at {harness.rig.mechanics.zoom:.2f}x"
                )
                failures.append(
                    f"{context}: error {errors_deg[-1]:.1f} deg; {ground_truth}; {harness.status}"
                )
            _resume_tracking(harness)
            if testbed.monitor.overtravel_deg > max(overtravel_deg, MAX_OVERTRAVEL_DEG):
                failures.append(f"{context}: {testbed.monitor.overtravel_deg:.1f} deg past a limit")
        if "Traceback" in harness.log:
            failures.append(harness.log)
    finally:
        testbed.monitor.close()
        harness.close()
    return ChaosResult(counts, failures, testbed.monitor.overtravel_deg, moving_count, errors_deg)


@click.command(help=__doc__)
@click.option("--faults", default=100)
@click.option("--seed", default=0)
@click.option("--uncalibrated", is_flag=True)
@click.option("--protocol", default="pelco-d")
def main(faults: int, seed: int, uncalibrated: bool, protocol: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        result = run_chaos(Path(directory), faults, seed, not uncalibrated, protocol)
    print(", ".join(f"{name} {count}" for name, count in result.counts.most_common()))
    errors_deg = sorted(result.errors_deg)
    print(
        f"{result.moving_count} occurred while the gimbal was moving. The maximum overtravel was "
        f"{result.overtravel_deg:.1f} degrees. {SETTLE_S:g} s after a fault, the median pose error "
        f"was {errors_deg[len(errors_deg) // 2]:.1f} degrees, and the maximum {errors_deg[-1]:.1f}."
    )
    print("\n".join(result.failures) or "No failure.")
    raise SystemExit(bool(result.failures))


if __name__ == "__main__":
    main()
