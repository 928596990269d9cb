"""Checks of the gimbal's port, and of communication with the gimbal."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from firmware_app.diagnostics import CheckResult
from firmware_app.errors import FollowcamError
from firmware_app.gimbal.port import open_port, query_pose, stop_and_release
from firmware_app.gimbal.protocol import Pose
from firmware_app.gimbal.protocol_session import (
    REQUIRED_REPLY_COUNT,
    PositionFeedback,
    ProtocolSession,
)
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.gimbal.transports.base import PORT_ERRORS, Transport
from firmware_app.gimbal.transports.serial_port import SerialTransport

_BAUD_RATES = (9600, 115200, 2400, 4800, 19200, 38400, 57600, 1_000_000)
_CH340_VENDOR = "1a86"
_REPLY_TIMEOUT_S = 3.0  # long enough for an Arduino to reset


def find_device_users(device: Path, proc: Path) -> Iterator[str]:
    """Yield the other processes that have `device` open, among those that this user can see."""
    for process in proc.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if process.name != str(os.getpid()) and any(
                link.readlink() == device for link in (process / "fd").iterdir()
            ):
                yield f"{(process / 'comm').read_text().strip()} (process {process.name})"


def check_serial_console(device: Path, proc: Path) -> str | None:
    """Return an error message if a kernel console or a getty uses `device`."""
    consoles = re.findall(r"(?<!\S)console=([^,\s]*)", (proc / "cmdline").read_text())
    is_kernel_console = any((Path("/dev") / name).resolve() == device for name in consoles)
    if is_kernel_console or any("getty" in user for user in find_device_users(device, proc)):
        return (
            f"A login console is on {device}, and will consume the head's replies. On a Pi, turn "
            "off the serial login shell in `sudo raspi-config`; on a Jetson, run "
            "`sudo systemctl disable --now nvgetty`."
        )
    return None


def check_usb_adapters(devices: Path = Path("/sys/bus/usb/devices")) -> Iterator[CheckResult]:
    """Report each CH340 USB serial adapter that has no tty."""
    for vendor in devices.glob("*/idVendor"):
        if vendor.read_text().strip() == _CH340_VENDOR and not any(vendor.parent.glob("*:*/tty*")):
            yield CheckResult(
                "PROBLEM",
                "A CH340 adapter is plugged in, but has no port. Run `sudo apt remove brltty`, and "
                "plug it in again. JetPack 6 has no driver for it: use an FTDI or CP2102 adapter.",
            )


def check_gimbal(settings: GimbalSettings, proc: Path = Path("/proc")) -> Iterator[CheckResult]:
    """Open the port and query the gimbal's position, without moving it."""
    device = Path(settings.port).resolve()
    name = settings.port_name
    users = ""
    if settings.transport == "serial":
        if problem := check_serial_console(device, proc):
            yield CheckResult("PROBLEM", problem)
            return
        users = ", ".join(find_device_users(device, proc))
    try:
        with contextlib.closing(open_port(settings)) as port:
            if users:
                yield CheckResult(
                    "note", f"{name} is also open in {users}. Stop that if it controls the head."
                )
            yield from _probe_gimbal(port, settings)
    except FollowcamError as error:
        yield CheckResult("PROBLEM", f"{error} It is open in {users}." if users else str(error))
    except PORT_ERRORS as error:
        yield CheckResult("PROBLEM", f"{name} failed while in use: {error}. Check its cable.")


def _probe_gimbal(port: Transport, settings: GimbalSettings) -> Iterator[CheckResult]:
    """Send only stop commands and queries, so that nothing moves, and diagnose the replies."""
    protocol = settings.build_protocol()
    traits = settings.traits
    protocol.greeting = settings.build_protocol().get_probes  # type: ignore[method-assign]
    session = ProtocolSession(protocol, traits, time.monotonic())
    deadline_s = time.monotonic() + _REPLY_TIMEOUT_S + traits.boot_s
    received = b""
    # A controller may report one position before it reports that its servos are off.
    reports: set[PositionFeedback] = set()
    while len(reports) < REQUIRED_REPLY_COUNT:
        deadline_s += session.exclude_stall(now_s := time.monotonic())
        received += (data := port.read())
        session.receive_data(data, now_s)
        # On a busy processor, the init sequence can use up the timeout before the first query.
        if now_s >= deadline_s + _REPLY_TIMEOUT_S * protocol.has_replied:
            break
        if packet := session.get_next_packet(now_s):
            port.write(packet)
        reports |= {session.feedback} if session.feedback else set()
        time.sleep(0.01)
    stop_and_release(port, protocol, traits.baud)
    protocol.parse_replies(port.read())  # a slow camera's reply to the last stop
    if protocol.complaint:
        yield CheckResult("PROBLEM", protocol.complaint)
    elif session.feedback:
        yield from _check_pose(session.feedback.pose, settings)
    elif protocol.has_invalid_pose:
        yield CheckResult("PROBLEM", "The head reports a position outside its range. Restart it.")
    elif protocol.has_replied:
        yield CheckResult("ok", "The head answers, but does not report its position.")
    elif isinstance(port, SerialTransport):
        yield _scan_baud_rates(port, settings) or _explain_missing_pose(settings, received)
    else:
        yield CheckResult(
            "PROBLEM", session.get_fault(math.inf) or "The head does not answer. Check it."
        )


def _check_pose(pose: Pose, settings: GimbalSettings) -> Iterator[CheckResult]:
    rate = f" at {settings.traits.baud} baud" * (settings.transport == "serial")
    yield CheckResult(
        "ok", "The head answers{}, from pan {:.1f} and tilt {:.1f}.".format(rate, *pose)
    )
    if not all(
        low <= deg <= high for deg, (low, high) in zip(pose, settings.limits_deg, strict=True)
    ):
        yield CheckResult(
            "note",
            "That is outside its limits, so it will move when followcam starts. If it is in "
            "mid-travel, correct the limits, or for Pelco-D the option middle_deg.",
        )


def _scan_baud_rates(transport: SerialTransport, settings: GimbalSettings) -> CheckResult | None:
    """Report the first other baud rate at which the gimbal returns its position."""
    baud = settings.traits.baud
    for trial_baud in (each for each in _BAUD_RATES if each != baud):
        protocol = settings.build_protocol()
        with contextlib.suppress(ValueError, *PORT_ERRORS):  # not every adapter has every rate
            transport.port.baudrate = trial_baud
            transport.port.reset_input_buffer()
            pose = query_pose(transport, protocol, trial_baud)
            # A simple gimbal may have interpreted the query as a move command.
            stop_and_release(transport, protocol, trial_baud)
            if pose:
                cause = f"The head answers at {trial_baud} baud, not {baud}."
                return CheckResult("PROBLEM", f"{cause} Set gimbal.baud to {trial_baud}.")
    return None


def _explain_missing_pose(settings: GimbalSettings, received: bytes) -> CheckResult:
    if received:
        return CheckResult(
            "note",
            "Bytes were received, but no position. That may be normal for this head; "
            "check it with --move.",
        )
    advice = "Check its power, its address, and that TX and RX (or A and B) are not swapped."
    if settings.protocol == "pelco-d":
        return CheckResult(
            "note",
            "The head does not answer, as many Pelco-D heads never do. Try --move. "
            f"If that fails: {advice}",
        )
    return CheckResult("PROBLEM", f"The head does not answer at any common baud rate. {advice}")
