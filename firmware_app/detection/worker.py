"""Runs the detector in a background thread, so that it never blocks a frame."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from firmware_app.detection.decode import Detection
from firmware_app.detection.detector import DetectionRequest

_RUN_TIMEOUT_S = 15.0
_MAX_POLL_GAP_S = 1.0  # a longer gap between polls means that this process was not running
_JOIN_TIMEOUT_S = 3.0
_NICENESS = 10
_HINT = "Tracking continues; run `followcam doctor`."
_YIELD_TIMEOUT_S = 0.02


class DetectorBackend(Protocol):
    """What `DetectorWorker` needs of a `Detector`, or of a user's detection function."""

    yield_to_frame_loop: Callable[[], object]

    @property
    def labels(self) -> Sequence[str]: ...
    @property
    def description(self) -> str: ...
    def process_request(self, request: DetectionRequest) -> list[Detection]: ...


class DetectorWorker:
    """The detector's thread. Each client has at most one request pending, bounding the queue."""

    def __init__(self, detector: DetectorBackend) -> None:
        self.detector = detector
        self.on_result: Callable[[], None] = lambda: None  # called in the detector's thread
        self._requests: queue.SimpleQueue[tuple[object, DetectionRequest] | None] = (
            queue.SimpleQueue()
        )
        self._results = WeakKeyDictionary[object, list[Detection]]()  # by client
        self._thread = threading.Thread(target=self._run, name="detector", daemon=True)
        self._busy_since_s: float | None = None
        self._cpu_clock = 0  # of the detector's thread
        self._cpu_s = 0.0
        self._polled_s = 0.0
        self._busy_s = 0.0  # in the current run
        self._blocked_s = 0.0  # since the thread last used CPU time
        self.error: Exception | None = None  # of the last run
        self.run_counts: dict[str, int] = {}  # by trigger; replaced whole, for other threads
        # Held by the frame loop from a frame's arrival to its command. Inference releases the
        # GIL, but the Python between two inferences would contend for it.
        self.frame_lock = threading.Lock()
        detector.yield_to_frame_loop = self._yield_to_frame_loop

    def start(self) -> None:
        self._thread.start()

    def submit_request(self, client: object, request: DetectionRequest) -> None:
        self._requests.put((client, request))

    def pop_result(self, client: object) -> list[Detection] | None:
        return self._results.pop(client, None)

    @property
    def fault(self) -> str | None:
        """A hang, overload or error message. Poll it: the timeouts advance only on a poll."""
        if since_s := self._busy_since_s:
            self._advance_timeouts(since_s, time.monotonic())
            if self._blocked_s > _RUN_TIMEOUT_S:
                return f"The detector has been blocked for over {_RUN_TIMEOUT_S:g} s. {_HINT}"
            if self._busy_s > _RUN_TIMEOUT_S > 2 * self._blocked_s:
                return (
                    "The processor is overloaded: one detector run has taken over "
                    f"{_RUN_TIMEOUT_S:g} s. Tracking continues; try a smaller model."
                )
        return f"The detector failed: {self.error}. {_HINT}" if self.error else None

    def _advance_timeouts(self, busy_since_s: float, now_s: float) -> None:
        if busy_since_s > self._polled_s:
            self._busy_s = 0.0
        elapsed_s = min(now_s - max(self._polled_s, busy_since_s), _MAX_POLL_GAP_S)
        previous_cpu_s = self._cpu_s
        with contextlib.suppress(OSError):  # the thread has just ended
            self._cpu_s = time.clock_gettime(self._cpu_clock)
        self._polled_s = now_s
        self._busy_s += elapsed_s
        self._blocked_s = self._blocked_s + elapsed_s if self._cpu_s == previous_cpu_s else 0.0

    def close(self) -> None:
        self._requests.put(None)

    def join(self) -> None:
        """Call after `close`: an inference during interpreter shutdown can crash the process."""
        if self._thread.is_alive():
            self._thread.join(_JOIN_TIMEOUT_S)

    def _yield_to_frame_loop(self) -> None:
        if self.frame_lock.acquire(timeout=_YIELD_TIMEOUT_S):
            self.frame_lock.release()

    def _run(self) -> None:
        os.nice(_NICENESS)  # per thread on Linux, so the frame loop has priority
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        while job := self._requests.get():
            client, request = job
            self._busy_since_s = time.monotonic()
            detections = []
            try:
                detections = self.detector.process_request(request)
                self.error = None
            except Exception as error:  # tracking must survive any runtime error
                self.error = error
            self._busy_since_s = None
            count = self.run_counts.get(request.trigger, 0) + 1
            self.run_counts = self.run_counts | {request.trigger: count}
            self._results[client] = detections
            self.on_result()
