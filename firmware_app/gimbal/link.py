"""The thread that owns the gimbal's port, and stops the gimbal when commands cease."""

import contextlib
import threading
import time
from collections import deque

from firmware_app.errors import FollowcamError, LoginError
from firmware_app.gimbal.port import open_port, stop_and_release
from firmware_app.gimbal.protocol import Command, Protocol
from firmware_app.gimbal.protocol_session import PositionFeedback, ProtocolSession
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.gimbal.transports.base import PORT_ERRORS, Transport
from firmware_app.gimbal.watchdog_process import WatchdogProcess

_TICK_S = 0.008
_RECONNECT_DELAY_S = 0.5
_WRITE_WAIT_S = 0.003


def _write_packet(port: Transport, protocol: Protocol, packet: bytes) -> None:
    try:
        port.write(packet)
    except TimeoutError:  # the output buffer was full, and has been discarded
        port.write(protocol.stop() or packet)


def _read_clock(session: ProtocolSession) -> float:
    session.exclude_stall(now_s := time.monotonic())
    return now_s


def _receive_data(port: Transport, session: ProtocolSession) -> None:
    now_s = _read_clock(session)  # first, so that the read returns all that arrived by then
    session.receive_data(port.read(), now_s)


class GimbalLink:
    """Runs a ProtocolSession on its own thread, and reopens the port after an error.

    Other threads never access the session. They submit requests through the methods, and read
    `is_ready`, `fault` and `feedback`.
    """

    def __init__(self, settings: GimbalSettings) -> None:
        settings.build_protocol()  # raises for a missing extra here, not in the thread
        self._settings = settings
        self._commands: deque[tuple[Command | None, float]] = deque(maxlen=1)
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._written = threading.Event()
        self._init_requested = threading.Event()
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gimbal", daemon=True)
        self.fault: str | None = None
        self.feedback: PositionFeedback | None = None
        self.is_ready = False

    def start(self) -> None:
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def send_command(self, command: Command | None) -> None:
        """Submits `command` without blocking. It is dropped unless `is_ready`. None means stop."""
        self._written.clear()
        self._commands.append((command, time.monotonic()))
        self._wake.set()

    def request_init(self) -> None:
        """Requests the init sequence, as when the gimbal ignores commands. Thread-safe."""
        self._init_requested.set()

    def repeat_stop(self) -> None:
        """Requests an early repeat of the stop. Thread-safe."""
        self._stop_requested.set()

    def wait_for_write(self) -> None:
        """Yields to the link thread for up to 3 ms, until it has handled the last command."""
        if self.is_ready:
            self._written.wait(_WRITE_WAIT_S)

    def close(self) -> None:
        """Stops the gimbal and closes the port. Thread-safe and idempotent."""
        self._closing.set()
        self._wake.set()
        if self.is_alive and self._thread is not threading.current_thread():
            self._thread.join(timeout=2)

    def _run(self) -> None:
        settings = self._settings
        login_failures = 0
        while not self._closing.is_set():
            protocol = settings.build_protocol()
            wait_s = _RECONNECT_DELAY_S
            stop = protocol.packets(protocol.stop())  # of a new instance: valid in any state
            try:
                with (
                    contextlib.closing(open_port(settings)) as port,
                    contextlib.closing(WatchdogProcess(port.get_stop_handle(stop))) as watchdog,
                ):
                    login_failures = -1  # no backoff at first: a login may just have expired
                    self._run_session(port, settings.build_protocol(), watchdog)
            except (FollowcamError, *PORT_ERRORS) as error:
                self._set_fault(error)
                if isinstance(error, LoginError) and (login_failures := login_failures + 1):
                    wait_s = error.get_retry_delay_s(login_failures)
            self._closing.wait(wait_s)

    def _set_fault(self, error: BaseException) -> None:
        io_fault = f"I/O error on gimbal.port {self._settings.port_name}. Check cable and power."
        self.fault = str(error) if isinstance(error, FollowcamError) else io_fault

    def _forward_requests(self, session: ProtocolSession) -> None:
        if self._commands:
            command, submitted_s = self._commands.pop()
            session.set_command(command, submitted_s)
        if self._init_requested.is_set():
            self._init_requested.clear()
            session.schedule_init(time.monotonic())
        if self._stop_requested.is_set():
            self._stop_requested.clear()
            session.repeat_stop()

    def _publish_state(self, session: ProtocolSession, now_s: float) -> None:
        is_ready = session.is_ready(now_s)
        fault = session.get_fault(now_s)
        if is_ready or fault:  # a port fault persists until the new session has a result
            self.fault = fault
        self.feedback = session.feedback
        self.is_ready = is_ready

    def _run_session(self, port: Transport, protocol: Protocol, watchdog: WatchdogProcess) -> None:
        session = ProtocolSession(protocol, self._settings.traits, time.monotonic())
        try:
            while not self._closing.is_set():
                self._wake.clear()
                _receive_data(port, session)  # before reply timeouts are evaluated
                self._forward_requests(session)
                if packet := session.get_next_packet(_read_clock(session)):
                    _write_packet(port, protocol, packet)
                self._written.set()
                _receive_data(port, session)
                self._publish_state(session, _read_clock(session))
                watchdog.send_heartbeat(time.monotonic())
                self._wake.wait(_TICK_S)
        except (FollowcamError, *PORT_ERRORS) as error:
            self._set_fault(error)  # now, since the last stop may take seconds to time out
            raise
        finally:
            self.is_ready = False
            self.feedback = None
            with contextlib.suppress(FollowcamError, *PORT_ERRORS):
                stop_and_release(port, protocol, self._settings.traits.baud)
