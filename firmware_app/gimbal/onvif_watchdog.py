"""The watchdog process for an ONVIF camera, which needs a login and so cannot share a port.

Its argument is the heartbeat timeout in seconds. The first line of standard input is a JSON list
of the address, user name and password, which would be visible to other users as arguments.
"""

import contextlib
import json
import sys
import time

from firmware_app.errors import FollowcamError, LoginError
from firmware_app.gimbal.transports.onvif_ptz import PtzClient
from firmware_app.gimbal.transports.soap import OnvifCamera
from firmware_app.gimbal.watchdog import REPEAT_COUNT, watch_heartbeat

_REPEAT_INTERVAL_S = 0.1


class _StopSender:
    def __init__(self, address: str, username: str | None, password: str | None) -> None:
        self._credentials = address, username, password
        self._client: PtzClient | None = None
        self._login_failures = 0
        self._next_login_s = 0.0
        self._ensure_connected()

    def _ensure_connected(self) -> None:
        if self._client or time.monotonic() < self._next_login_s:
            return
        with contextlib.suppress(FollowcamError):
            try:
                self._client = PtzClient(OnvifCamera(*self._credentials))
            except LoginError:  # back off, or the camera would lock the account
                self._login_failures += 1
                delay_s = LoginError.get_retry_delay_s(self._login_failures)
                self._next_login_s = time.monotonic() + delay_s

    def send_stops(self) -> None:
        """Sends several stops, because the daemon's last move may still be in flight."""
        for _ in range(REPEAT_COUNT):
            self._ensure_connected()
            if client := self._client:
                try:
                    client.send_stop()
                except FollowcamError:  # its clock may have drifted: reconnecting reads it again
                    client.camera.close()
                    self._client = None
                    continue
            time.sleep(_REPEAT_INTERVAL_S)


if __name__ == "__main__":
    watch_heartbeat(float(sys.argv[1]), _StopSender(*json.loads(sys.stdin.readline())).send_stops)
