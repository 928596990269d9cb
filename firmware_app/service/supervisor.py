"""The main thread. It does no work that could hang, so it can always stop the gimbal."""

import ctypes
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firmware_app.errors import FollowcamError
from firmware_app.gimbal.link import GimbalLink
from firmware_app.service.preferences import Preferences
from firmware_app.service.systemd import get_watchdog_period_s, notify_systemd
from firmware_app.settings import Settings
from firmware_app.storage.state import StateLock

if TYPE_CHECKING:
    from firmware_app.camera.live import CameraSource
    from firmware_app.service.daemon import Daemon

log = logging.getLogger(__name__)
_TICK_S = 0.05
_M_ARENA_MAX = -8  # glibc's mallopt parameter


def _limit_malloc_arenas() -> None:
    """Use one malloc arena, so that a thread can reuse what another has freed. It saves 7 MB."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _create_link(settings: Settings) -> GimbalLink | None:
    return GimbalLink(settings.motors) if settings.motors else None


class Supervisor:
    """Owns the gimbal link and the signal handlers, and replaces the daemon at each reload."""

    def __init__(
        self, load: Callable[[dict[str, Any]], Settings], source: "CameraSource | None" = None
    ) -> None:
        """`load` reads the settings file, and applies the changes that it gets by dotted name."""
        self._preferences = Preferences(load)
        self._preferences.on_change = self._request_reload
        settings = self._preferences.load_settings()
        self._settings = settings
        self._source = source
        self._link = _create_link(settings)
        self._locks: dict[Path, StateLock] = {}
        self._daemon: Daemon | None = None
        self._built: Daemon | FollowcamError | None = None  # the builder thread's result
        self._builder = threading.Thread()
        self._failure: BaseException | None = None
        self._is_stopping = False
        self._is_reload_requested = False
        self._notified_s = 0.0
        self._had_terminal = os.isatty(2)

    def run(self, is_finished: Callable[["Daemon"], bool] = lambda daemon: False) -> None:
        """Run until a signal, the end of the video, or `is_finished`, which is polled each tick."""
        signal_numbers = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
        handlers = [signal.signal(number, self._handle_signal) for number in signal_numbers]
        hook = threading.excepthook
        threading.excepthook = self._handle_thread_failure
        sys.setswitchinterval(0.0001)  # no frame or stop should wait 5 ms for the interpreter
        _limit_malloc_arenas()
        try:
            self._lock_state_directory(self._settings)
            if self._link:
                self._link.start()  # it sends a stop first, before anything slow is loaded
            self._start_build(lambda: self._settings)
            while not (self._is_stopping or self._failure):
                self._run_tick()
                if self._daemon and (self._daemon.camera.has_ended or is_finished(self._daemon)):
                    break
                time.sleep(_TICK_S)
        finally:
            if self._link:
                self._link.close()
            notify_systemd("STOPPING=1")
            if self._daemon:
                self._daemon.close()
            self._release_locks(keep=None)
            threading.excepthook = hook
            for number, handler in zip(signal_numbers, handlers, strict=True):
                signal.signal(number, handler)
        if self._failure:
            raise self._failure

    def _lock_state_directory(self, settings: Settings) -> None:
        if (path := settings.state_dir.resolve()) not in self._locks:
            self._locks[path] = StateLock(settings.state_dir)

    def _release_locks(self, keep: Settings | None) -> None:
        for path in set(self._locks) - {keep and keep.state_dir.resolve()}:
            self._locks.pop(path).close()

    def _handle_signal(self, number: int, _frame: Any) -> None:
        if number == signal.SIGHUP and not self._is_terminal_closed():
            self._request_reload()
        else:
            self._is_stopping = True

    def _request_reload(self) -> None:
        self._is_reload_requested = True

    def _is_terminal_closed(self) -> bool:
        """Whether SIGHUP means a hangup, which ends the run since the gimbal is unattended."""
        return self._had_terminal and not os.isatty(2)

    def _handle_thread_failure(self, failure: Any) -> None:
        self._failure = self._failure or failure.exc_value

    def _start_build(self, load_settings: Callable[[], Settings]) -> None:
        """Build a daemon in another thread, since imports and model loading are slow."""

        def build_daemon() -> None:
            from firmware_app.service.warm_up import warm_up

            warm_up()
            from firmware_app.service.daemon import Daemon

            if self._daemon is None:
                gc.freeze()  # so that no collection during a frame traverses the libraries
            try:
                settings = load_settings()
                self._lock_state_directory(settings)
                is_same_gimbal = settings.motors == self._settings.motors
                link = self._link if is_same_gimbal else _create_link(settings)
                self._built = Daemon(settings, link, self._source, self._daemon, self._preferences)
            except FollowcamError as error:
                self._built = error

        self._builder = threading.Thread(target=build_daemon, name="builder", daemon=True)
        self._builder.start()

    def _run_tick(self) -> None:
        """Activate a built daemon or start a requested reload, and notify systemd's watchdog."""
        built = self._built
        now_s = time.monotonic()
        if built:
            self._built = None
            self._activate_daemon(built)
            self._release_locks(keep=self._settings)
        elif self._is_reload_requested and not self._builder.is_alive():
            self._is_reload_requested = False
            self._start_build(self._preferences.load_settings)
        if self._daemon and now_s - self._notified_s >= get_watchdog_period_s():
            status = self._daemon.loop.hub.latest.status
            line = " ".join([f"{status.summary}.", *status.faults.values()]).replace("\n", " ")
            has_progressed = self._daemon.loop.progress_s > self._notified_s
            message = f"{line}\nWATCHDOG=1" if has_progressed else "The loop is stuck."
            notify_systemd(f"STATUS={message}")
            self._notified_s = now_s

    def _activate_daemon(self, built: "Daemon | FollowcamError") -> None:
        previous = self._daemon
        if isinstance(built, FollowcamError):
            if previous is None:
                raise built
            log.error("The old settings are kept. %s", built)
            return
        if previous:
            if previous.link:
                previous.link.send_command(None)
            previous.close(built)
            log.info("The new settings are in use.")
        if built.link is not self._link:
            if self._link:
                self._link.close()
            if built.link:
                built.link.start()
        self._daemon = built
        self._link = built.link
        self._settings = built.settings
        built.start()
        notify_systemd("READY=1")
