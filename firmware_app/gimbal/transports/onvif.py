"""The ONVIF transport, which converts the `onvif` protocol's JSON lines to PTZ requests."""

import json
import queue
import threading

from firmware_app.errors import FollowcamError
from firmware_app.gimbal.transports.base import StopProgram, Transport
from firmware_app.gimbal.transports.onvif_ptz import PtzClient
from firmware_app.gimbal.transports.soap import OnvifCamera, OnvifError

_REJECTION_ADVICE = "Check that this account has PTZ rights, and that privacy mode is off."


class OnvifTransport(Transport):
    """Sends on a worker thread, with one request in flight and only the latest one pending."""

    def __init__(self, address: str, username: str | None, password: str | None) -> None:
        self._credentials = [address, username, password]
        self._client = PtzClient(OnvifCamera(address, username, password))
        self._replies: queue.SimpleQueue[bytes | FollowcamError] = queue.SimpleQueue()
        self._has_failed = False
        self._condition = threading.Condition()  # guards the four attributes below
        self._pending: bytes | None = None
        self._is_busy = False
        self._is_closing = False
        self._last_error: FollowcamError | None = None
        threading.Thread(target=self._run, name="onvif", daemon=True).start()

    def write(self, packet: bytes) -> None:
        with self._condition:
            self._pending = packet
            self._condition.notify_all()

    def read(self) -> bytes:
        reply = b"" if self._replies.empty() else self._replies.get()
        if isinstance(reply, FollowcamError):
            raise reply
        return reply

    def flush(self) -> None:
        with self._condition:  # the HTTP timeout bounds this wait
            self._condition.wait_for(lambda: not (self._pending or self._is_busy))
            if self._last_error:
                raise self._last_error

    def close(self) -> None:
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()

    def get_stop_handle(self, stop: list[bytes]) -> StopProgram:
        return StopProgram("firmware_app.gimbal.onvif_watchdog", json.dumps(self._credentials))

    def _run(self) -> None:
        while packet := self._wait_for_packet():
            error: FollowcamError | None = None
            try:
                self._send_with_retry(json.loads(packet))
                self._replies.put(b"[]\n")
            except OnvifError as rejection:
                error = FollowcamError(f"{rejection} {_REJECTION_ADVICE}")
                self._replies.put(f"{json.dumps([str(error)])}\n".encode())
            except FollowcamError as failure:
                error = failure
                self._replies.put(error)
            with self._condition:
                self._last_error = error
                self._is_busy = False
                self._condition.notify_all()
        self._client.camera.close()

    def _wait_for_packet(self) -> bytes | None:
        """Returns None once the transport is closed and no packet is pending."""
        with self._condition:
            self._condition.wait_for(lambda: self._pending or self._is_closing)
            packet, self._pending = self._pending, None
            self._is_busy = packet is not None
            return packet

    def _send_with_retry(self, speeds: list[float]) -> None:
        """Tolerates one failure, since a stall of this process expires a login or connection."""
        try:
            if any(speeds):
                self._client.send_velocity(*speeds)
            elif speeds:
                self._client.send_stop()
            else:
                self._client.camera.read_clock()
            self._has_failed = False
        except FollowcamError as error:
            if self._has_failed or isinstance(error, OnvifError):
                raise
            self._has_failed = True
            self._client.camera.read_clock()
            if speeds:  # they are stale by now, and the session resends a current move
                self._client.send_stop()
