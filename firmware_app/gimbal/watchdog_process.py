"""Starts the watchdog process for an open port, and sends it the daemon's heartbeat."""

import math
import os
import subprocess
import sys
from collections.abc import Sequence

from firmware_app.errors import FollowcamError
from firmware_app.gimbal import watchdog
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S
from firmware_app.gimbal.transports.base import StopHandle, StopProgram

_HEARTBEAT_INTERVAL_S = 0.05


class WatchdogProcess:
    """The daemon's end of the watchdog. A position gimbal has no stop packets, and needs none."""

    def __init__(self, handle: StopHandle | StopProgram | None) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._heartbeat_s = -math.inf
        timeout_s = COMMAND_TTL_S + _HEARTBEAT_INTERVAL_S
        if isinstance(handle, StopProgram):
            # This process's sys.path, so that neither imports from another working directory.
            script = (
                f"import runpy, sys; sys.path[:] = {list(map(os.path.abspath, sys.path))!r}; "
                f"runpy.run_module({handle.module!r}, run_name='__main__')"
            )
            self._start_process(["-c", script, timeout_s])
            os.write(self._pipe, f"{handle.stdin_line}\n".encode())
        elif handle and handle.packets:
            descriptor, packets, ioctl = handle
            arguments = timeout_s, descriptor, ioctl, *(packet.hex() for packet in packets)
            self._start_process(["-S", watchdog.__file__, *arguments], [descriptor])

    def _start_process(self, arguments: Sequence[object], descriptors: Sequence[int] = ()) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # or Ctrl-Z would suspend it too
        )
        assert self._process.stdin
        self._pipe = self._process.stdin.fileno()
        os.set_blocking(self._pipe, False)

    def send_heartbeat(self, now_s: float) -> None:
        if self._process and now_s - self._heartbeat_s >= _HEARTBEAT_INTERVAL_S:
            self._heartbeat_s = now_s
            try:
                os.write(self._pipe, b".")
            except OSError as error:
                raise FollowcamError(
                    "The gimbal watchdog process has died, and is being restarted. "
                    "Check the system log for an out-of-memory kill."
                ) from error

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
