"""The serial transport."""

import contextlib
import io
import select

import serial

from firmware_app.gimbal.transports.base import PORT_ERRORS, StopHandle, Transport, build_open_error

_WRITE_TIMEOUT_S = 0.2


class SerialTransport(Transport):
    """A serial device or a pyserial URL, with non-blocking reads."""

    def __init__(self, name: str, baud: int, exclusive: bool) -> None:
        self._descriptor: int | None = None
        try:
            self.port = serial.serial_for_url(name, baud, timeout=0, exclusive=exclusive or None)
            with contextlib.suppress(io.UnsupportedOperation):  # rfc2217 has no descriptor
                self._descriptor = self.port.fileno()
                self.port.write_timeout = 0
        except (*PORT_ERRORS, ValueError) as error:
            enoent_hint = "Check the cable; `followcam doctor` lists the ports."
            raise build_open_error(name, error, "dialout", enoent_hint) from error

    def write(self, packet: bytes) -> None:
        """Times out with select(), since pyserial's timeout also expires on a thread stall."""
        if self._descriptor is None:
            self.port.write(packet)
            return
        _, writable, _ = select.select([], [self._descriptor], [], _WRITE_TIMEOUT_S)
        if not writable or self.port.write(packet) != len(packet):
            self.port.reset_output_buffer()  # or stale moves would be sent later
            raise TimeoutError

    def read(self) -> bytes:
        return bytes(self.port.read(4096))

    def close(self) -> None:
        self.port.close()

    def get_stop_handle(self, stop: list[bytes]) -> StopHandle | None:
        return None if self._descriptor is None else StopHandle(self._descriptor, stop)
