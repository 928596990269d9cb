"""JPEG frames for viewers. Each is encoded on demand, and at most once."""

import asyncio
import contextlib
import math
import time
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from firmware_app.errors import FollowcamError
from firmware_app.framing.commands import DisplayedFrame
from firmware_app.geometry import get_image_size
from firmware_app.images import to_jpeg
from firmware_app.status import Status
from firmware_app.web.state_hub import StateHub, StatusUpdate

_HISTORY_TTL_S = 5.0
_MAX_HISTORY_BYTES = 8e6
_MAX_RETAINED_S = 60.0  # the follower's history of camera motion is about this long
_CATCH_UP_FRAMES = 6
JpegVariant = Literal["reduced", "full", "shot"]


def _encode_jpeg(update: StatusUpdate, variant: JpegVariant) -> bytes:
    assert update.capture
    image, frame = update.capture
    if variant == "reduced":
        return to_jpeg(frame.image)
    if variant == "shot":
        image = image.crop_and_resize(*update.output_geometry)
    return to_jpeg(image.to_bgr())


class JpegCache:
    """Encodes the latest frame, and keeps recently served ones for `follow` commands.

    Use it only on the server's event loop.
    """

    def __init__(self, hub: StateHub) -> None:
        self._hub = hub
        self._loop = asyncio.get_running_loop()
        self._encoder = ThreadPoolExecutor(1, "jpeg")
        self._encoder_lock = asyncio.Lock()
        self._status_published = asyncio.Event()
        self._history: dict[int, DisplayedFrame] = {}  # by frame number, oldest first
        self._expiries_s: dict[int, float] = {}  # of each frame in _history
        self._latest_jpegs: dict[JpegVariant, tuple[int, bytes]] = {}
        self._waiter_count = 0
        self.encoded_count = 0
        hub.status_updates.add_listener(self._handle_status)

    def close(self) -> None:
        self._hub.status_updates.remove_listener(self._handle_status)
        self._encoder.shutdown(wait=False)

    def _handle_status(self, _: StatusUpdate) -> None:
        if self._waiter_count:
            with contextlib.suppress(RuntimeError):  # the server has just closed
                self._loop.call_soon_threadsafe(self._status_published.set)

    async def get_latest(self, after: int, variant: JpegVariant) -> tuple[bytes, Status]:
        """Return the latest JPEG and status. Waits about 1 s for a frame other than `after`."""
        deadline_s = self._loop.time() + 1
        self._waiter_count += 1
        try:
            while (
                self._hub.latest.status.frame_count in (after, 0) and self._loop.time() < deadline_s
            ):
                self._status_published.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._status_published.wait(), 0.5)
        finally:
            self._waiter_count -= 1
        async with self._encoder_lock:
            update = self._hub.latest
            status, capture = update
            if capture is None or status.state == "blind":
                raise FollowcamError("The camera is delivering no frames.")
            # Share one encoding between variants that are the same image.
            uncropped = capture.raw_image.bounds, status.size_px
            if variant == "shot" and update.output_geometry == uncropped:
                variant = "full"
            if variant == "full" and get_image_size(capture.frame.image) == status.size_px:
                variant = "reduced"
            # A `follow` command may refer to this frame.
            if variant != "shot" and status.frame_count not in self._history:
                jpeg = await self._get_jpeg(update, "reduced")
                self._add_to_history(status.frame_count, DisplayedFrame(jpeg, capture.time_s))
            return await self._get_jpeg(update, variant), status

    async def _get_jpeg(self, update: StatusUpdate, variant: JpegVariant) -> bytes:
        number = update.status.frame_count
        if variant not in self._latest_jpegs or self._latest_jpegs[variant][0] != number:
            jpeg = await self._loop.run_in_executor(self._encoder, _encode_jpeg, update, variant)
            self.encoded_count += 1
            self._latest_jpegs[variant] = (number, jpeg)
        return self._latest_jpegs[variant][1]

    def _add_to_history(self, number: int, frame: DisplayedFrame) -> None:
        """Store `frame`, and evict frames that have expired or exceed the size limit."""
        now_s = time.monotonic()
        self._history[number] = frame
        self._expiries_s[number] = now_s + _HISTORY_TTL_S
        total_bytes = sum(len(each.jpeg) for each in self._history.values())
        for oldest in sorted(self._history, key=self._expiries_s.__getitem__)[:-1]:
            if self._expiries_s[oldest] >= now_s and total_bytes <= _MAX_HISTORY_BYTES:
                break
            total_bytes -= len(self._history.pop(oldest).jpeg)
            del self._expiries_s[oldest]

    def retain_frame(self, number: int) -> None:
        """Renew the expiry of a frame that a viewer is drawing on, and of its catch-up frames."""
        now_s = time.monotonic()
        if number in self._history and now_s - self._history[number].time_s < _MAX_RETAINED_S:
            self._expiries_s |= dict.fromkeys(
                self._select_catch_up_frames(number), now_s + _HISTORY_TTL_S
            )

    def _select_catch_up_frames(self, number: int) -> list[int]:
        """Return frame numbers from `number` to the latest, as evenly spaced as possible."""
        numbers = [each for each in self._history if each >= number]
        span = numbers[-1] - number
        targets = (
            number + span * index // (_CATCH_UP_FRAMES - 1) for index in range(_CATCH_UP_FRAMES)
        )
        return sorted({numbers[bisect_right(numbers, target) - 1] for target in targets})

    def get_frames_since(self, number: int) -> tuple[DisplayedFrame, ...]:
        """Return frame `number`, and a few later ones to track a selection up to the present."""
        if self._expiries_s.get(number, -math.inf) < time.monotonic():
            raise FollowcamError(f"Frame {number} is too old. Choose again in the live picture.")
        return tuple(self._history[each] for each in self._select_catch_up_frames(number))
