"""The sd_notify protocol: readiness, status and watchdog messages to systemd."""

import contextlib
import os
import socket


def notify_systemd(message: str) -> None:
    """Send `message` to $NOTIFY_SOCKET without blocking. Outside systemd, do nothing."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            is_abstract = address.startswith("@")
            out.sendto(
                message.encode(errors="backslashreplace"),
                socket.MSG_DONTWAIT,
                f"\0{address[1:]}" if is_abstract else address,
            )


def get_watchdog_period_s() -> float:
    """A third of systemd's watchdog timeout, and at most 1 s."""
    return min(int(os.environ.get("WATCHDOG_USEC") or 3e6) / 3e6, 1.0)
