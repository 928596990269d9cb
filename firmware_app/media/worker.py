"""Supervised subprocesses, which are restarted if they hang or exit.

Messages are pickled. The first is the configuration, so no secret is on the command line.
"""

import contextlib
import fcntl
import io
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from traceback import extract_tb
from typing import Any, NamedTuple

_HEARTBEAT_INTERVAL_S = 0.2
_START_TIMEOUT_S = 30.0
_RESTART_DELAY_S = 0.5
_SHUTDOWN_TIMEOUT_S = 1.0
_MAX_QUEUED_BYTES = 13e6
_PIPE_BYTES = 1 << 20
_MAX_SLOWDOWN = 15  # a process that keeps using CPU time gets this multiple of its timeout


class Heartbeat(NamedTuple):
    """A subprocess's liveness message, with its current fault."""

    fault: str | None = None


class DroppedMessage:
    """A subprocess's notice that it skipped a message to catch up."""


class _ReplyStream(io.RawIOBase):
    """Reads from a child process, and raises TimeoutError if it hangs, but not if it is slow.

    The timeout counts polls, so time in which this process was not running does not count.
    Nor does a poll during which the child's main thread used or waited for the processor.
    """

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self._connection = connection
        self._stat_path = Path(f"/proc/{pid}/task/{pid}/stat")
        self.timeout_s = _START_TIMEOUT_S
        connection.settimeout(_HEARTBEAT_INTERVAL_S)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        waited_s = 0.0
        previous_ticks = None
        while waited_s < self.timeout_s:
            with contextlib.suppress(TimeoutError):
                return self._connection.recv_into(buffer)
            fields = self._stat_path.read_bytes().rpartition(b")")[2].split()
            ticks = fields[11:13]  # utime and stime
            is_busy = fields[0] == b"R" or ticks != previous_ticks
            previous_ticks = ticks
            waited_s += _HEARTBEAT_INTERVAL_S / _MAX_SLOWDOWN if is_busy else _HEARTBEAT_INTERVAL_S
        raise TimeoutError


class WorkerProcess:
    """Runs `python -m module`, and restarts it after `timeout_s` without a reply."""

    def __init__(
        self,
        module: str,
        build_config: Callable[[int], object],  # called with the failure count
        on_reply: Callable[[Any], None],
        timeout_s: float,
        restart_fault: str,  # reported while the subprocess restarts
    ) -> None:
        self._module = module
        self._build_config = build_config
        self._on_reply = on_reply
        self._timeout_s = timeout_s
        self._restart_fault = restart_fault
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._queued_bytes = 0
        self._queue_lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._supervise_process, name=module.split(".")[-1], daemon=True
        )
        self.fault: str | None = None
        self._last_child_fault: str | None = None
        self.is_starting = True  # also during a restart

    def start(self) -> None:
        self._thread.start()

    def send(self, message: Any) -> bool:
        """Queue `message` without blocking. Return False if the queue is full."""
        with self._queue_lock:
            if self._queued_bytes > _MAX_QUEUED_BYTES:
                return False
            self._queued_bytes += memoryview(message.data).nbytes
        self._queue.put((message, time.monotonic()))
        return True

    def close(self) -> None:
        """Wait up to `_SHUTDOWN_TIMEOUT_S` for the subprocess to exit, then kill it."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_SHUTDOWN_TIMEOUT_S)
        if self._process:
            self._process.kill()

    def _supervise_process(self) -> None:
        failure_count = 0
        while not self._closing.is_set():
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
                self._run_process(self._build_config(failure_count))
            if not self._closing.is_set():
                self.fault = f"{self._restart_fault} {self._last_child_fault or ''}".strip()
                self.is_starting = True
                self._last_child_fault = None
                failure_count += 1
            self._closing.wait(_RESTART_DELAY_S)

    def _run_process(self, config: object) -> None:
        """Start the subprocess, and dispatch its replies until it exits or times out."""
        parent_socket, child_socket = socket.socketpair()  # unlike a pipe, it can time out
        with parent_socket, child_socket:
            process = subprocess.Popen(
                [sys.executable, "-m", self._module],
                stdin=subprocess.PIPE,
                stdout=child_socket.fileno(),
                stderr=subprocess.DEVNULL,  # libraries print URLs with stream keys there
                cwd=Path(__file__).parents[2],
                start_new_session=True,  # so that Ctrl-C does not interrupt it
            )
            self._process = process
            child_socket.close()
            writer = threading.Thread(
                target=self._write_messages, args=(process, config), daemon=True
            )
            writer.start()
            try:
                stream = _ReplyStream(parent_socket, process.pid)
                replies = io.BufferedReader(stream)
                while True:
                    if isinstance(message := pickle.load(replies), Heartbeat):
                        self.fault = message.fault
                        self._last_child_fault = message.fault
                        self.is_starting = False
                        stream.timeout_s = self._timeout_s
                    else:
                        self._on_reply(message)
            finally:
                process.kill()
                process.wait()
                writer.join()

    def _write_messages(self, process: "subprocess.Popen[bytes]", message: Any) -> None:
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin as pipe:
            with contextlib.suppress(PermissionError):  # a larger pipe is only an optimization
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            while process.returncode is None and (message or not self._closing.is_set()):
                if message:
                    pickle.dump(message, pipe, 5)
                    pipe.flush()
                message = self._dequeue_message()

    def _dequeue_message(self) -> Any:
        with contextlib.suppress(queue.Empty):
            message, queued_s = self._queue.get(timeout=_HEARTBEAT_INTERVAL_S / 2)
            with self._queue_lock:
                self._queued_bytes -= memoryview(message.data).nbytes
            return message, queued_s
        return None


class ParentConnection:
    """The subprocess's end of a `WorkerProcess`, on its stdin and stdout."""

    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # so that a library's own output cannot corrupt the replies
        # Not sys.stdin, whose lock the interpreter acquires at exit.
        self._requests = os.fdopen(os.dup(0), "rb")
        self._last_heartbeat_s = 0.0
        self._reply_lock = threading.Lock()
        sys.excepthook = self._report_crash
        self.config = pickle.load(self._requests)
        self._inbox: queue.Queue[Any] = queue.Queue(2)
        threading.Thread(target=self._read_requests, daemon=True).start()

    def _report_crash(self, kind: type[BaseException], _: BaseException, trace: Any) -> None:
        """Report the exception's type and traceback. Its message may contain a secret URL."""
        locations = (f"{Path(each.filename).name}:{each.lineno}" for each in extract_tb(trace))
        self.send_replies(Heartbeat(f"It raised {kind.__name__} at {', '.join(locations)}."))

    def _read_requests(self) -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._inbox.put(pickle.load(self._requests))
        self._inbox.put(EOFError)
        # A killed daemon cannot terminate this process, whose main thread may be blocked on I/O.
        threading.Event().wait(_SHUTDOWN_TIMEOUT_S)
        os._exit(0)

    def receive_messages(self) -> Iterator[tuple[Any, float]]:
        """Yield each message and the time at which the daemon queued it, until stdin closes.

        The message is None after `interrupt_wait`, or after `_HEARTBEAT_INTERVAL_S` without one.
        """
        while True:
            try:
                if (item := self._inbox.get(timeout=_HEARTBEAT_INTERVAL_S)) is EOFError:
                    return
            except queue.Empty:
                item = None
            yield item or (None, time.monotonic())

    def interrupt_wait(self) -> None:
        """Make `receive_messages` yield. It never blocks."""
        with contextlib.suppress(queue.Full):
            self._inbox.put_nowait(None)

    def send_heartbeat(self, fault: str | None) -> None:
        if (now_s := time.monotonic()) - self._last_heartbeat_s > _HEARTBEAT_INTERVAL_S / 2:
            self._last_heartbeat_s = now_s
            self.send_replies(Heartbeat(fault))

    def send_replies(self, *messages: object) -> None:
        with self._reply_lock:
            for message in messages:
                pickle.dump(message, self._replies, 5)
            self._replies.flush()
