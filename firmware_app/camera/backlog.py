"""Bounds the latency of a live stream that is decoded more slowly than it arrives."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")
_MAX_BACKLOG_COUNT = 2048


def read_ahead(
    items: Iterable[Item], is_keyframe: Callable[[Item], bool]
) -> Generator[tuple[Item, bool], None, None]:
    """Reads `items` in a thread, and yields each with whether it is stale.

    An item is stale if a later keyframe has arrived, since decoding can resume from that.
    """
    backlog: queue.Queue[Any] = queue.Queue(_MAX_BACKLOG_COUNT)
    closing = threading.Event()
    latest_keyframe_index = -1

    def read_items() -> None:
        nonlocal latest_keyframe_index
        try:
            for index, item in enumerate(items):
                if closing.is_set():
                    break
                if is_keyframe(item):
                    latest_keyframe_index = index
                backlog.put((index, item))
            backlog.put(None)
        except BaseException as error:  # raised again in the consumer
            backlog.put(error)

    threading.Thread(target=read_items, name="camera reader", daemon=True).start()
    entry: Any = ()
    try:
        while isinstance(entry := backlog.get(), tuple):
            yield entry[1], entry[0] < latest_keyframe_index
        if entry is not None:
            raise entry
    finally:
        closing.set()
        while isinstance(entry, tuple):  # the source must stay open until the thread has ended
            entry = backlog.get()
