"""A separate process that stops a speed gimbal when the daemon is frozen, suspended or killed.

Its arguments are the heartbeat timeout in seconds, the open port's descriptor, an ioctl request
(0 to write instead), and the stop packets in hex. The heartbeat is any data on standard input.
It imports only a few standard modules, to keep its memory small.
"""

import fcntl
import os
import select
import sys
import time
from collections.abc import Callable

REPEAT_COUNT = 3  # a lost stop cannot be detected


def _send_stops(descriptor: int, request: int, packets: list[bytes]) -> None:
    for packet in packets * REPEAT_COUNT:
        try:
            fcntl.ioctl(descriptor, request, packet) if request else os.write(descriptor, packet)
        except OSError:  # buffer full, port lost, or an earlier datagram was refused
            continue
        time.sleep(0.025)


def watch_heartbeat(timeout_s: float, send_stops: Callable[[], None]) -> None:
    """Calls `send_stops` after each `timeout_s` without input, and at the end of input."""
    while True:
        if not select.select([0], [], [], timeout_s)[0]:
            send_stops()
        elif not os.read(0, 4096):
            send_stops()
            return


if __name__ == "__main__":
    _, timeout, descriptor, request, *hex_packets = sys.argv
    packets = list(map(bytes.fromhex, hex_packets))
    watch_heartbeat(float(timeout), lambda: _send_stops(int(descriptor), int(request), packets))
