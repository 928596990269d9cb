"""Subprocess equivalent to `gst-launch-1.0`, which reads its arguments from stdin as a JSON list.

On the command line they would show in `ps`, passwords included. The last element must be `fdsink`.
It imports only the standard library, and runs until an error, the end of the stream or SIGINT.
"""

import ctypes
import json
import os
import re
import signal
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

_STATE_NULL = 1
_STATE_PAUSED = 3
_STATE_PLAYING = 4
_MESSAGE_EOS = 1 << 0
_MESSAGE_ERROR = 1 << 1
_MESSAGE_CLOCK_LOST = 1 << 10
_MESSAGE_LATENCY = 1 << 19
_POLL_INTERVAL_NS = 50_000_000


class _GError(ctypes.Structure):
    _fields_ = (("domain", c_int), ("code", c_int), ("message", c_char_p))


class _GstMessage(ctypes.Structure):
    _fields_ = (("header", c_uint64 * 8), ("type", c_int))  # a GstMiniObject comes first


def _load_library() -> Any:
    try:
        gst = ctypes.CDLL("libgstreamer-1.0.so.0")
    except OSError:
        sys.exit("error: GStreamer is missing. Run `sudo apt install gstreamer1.0-plugins-good`")
    for name in ("parse_launchv", "element_get_bus", "bus_timed_pop_filtered"):
        getattr(gst, f"gst_{name}").restype = c_void_p
    return gst


def _build_argv(arguments: list[bytes]) -> Any:
    return (c_char_p * (len(arguments) + 1))(*arguments)


def _parse_pipeline(gst: Any, arguments: list[bytes]) -> c_void_p:
    argc = c_int(len(arguments) + 1)
    argv = _build_argv([b"followcam", *arguments])
    gst.gst_init(byref(argc), byref(ctypes.pointer(argv)))  # removes the --gst options
    # Options of gst-launch itself, such as -e, do not affect the frames.
    elements = [each for each in argv[1 : argc.value] if not re.match(rb"--?[a-z]", each)]
    error = POINTER(_GError)()
    pipeline = c_void_p(gst.gst_parse_launchv(_build_argv(elements), byref(error)))
    if error:
        sys.exit(f"erroneous pipeline: {error.contents.message.decode(errors='replace')}")
    return pipeline


def _run_pipeline(gst: Any, pipeline: c_void_p) -> None:
    """Play `pipeline`, and handle its bus messages until an error or the end of the stream."""
    bus = c_void_p(gst.gst_element_get_bus(pipeline))
    mask = _MESSAGE_EOS | _MESSAGE_ERROR | _MESSAGE_CLOCK_LOST | _MESSAGE_LATENCY
    gst.gst_element_set_state(pipeline, _STATE_PLAYING)  # a failure is posted on the bus
    while True:
        gst.g_main_context_iteration(None, False)  # some elements need the GLib main loop
        message = c_void_p(gst.gst_bus_timed_pop_filtered(bus, c_uint64(_POLL_INTERVAL_NS), mask))
        if not message:
            continue
        message_type = ctypes.cast(message, POINTER(_GstMessage)).contents.type
        if message_type == _MESSAGE_EOS:
            return
        if message_type == _MESSAGE_ERROR:
            error = POINTER(_GError)()
            gst.gst_message_parse_error(message, byref(error), None)
            sys.exit(f"error: {error.contents.message.decode(errors='replace')}")
        if message_type == _MESSAGE_LATENCY:
            gst.gst_bin_recalculate_latency(pipeline)
        else:  # the clock was lost, and pausing selects a new one
            gst.gst_element_set_state(pipeline, _STATE_PAUSED)
            gst.gst_element_set_state(pipeline, _STATE_PLAYING)
        gst.gst_mini_object_unref(message)


def main() -> None:
    signal.signal(signal.SIGINT, lambda *_: sys.exit())
    arguments = json.load(sys.stdin)
    frame_fd = os.dup(1)
    os.dup2(2, 1)  # so that an element's own output cannot corrupt the frames
    gst = _load_library()
    pipeline = _parse_pipeline(gst, [each.encode() for each in (*arguments, f"fd={frame_fd}")])
    try:
        _run_pipeline(gst, pipeline)
    finally:
        gst.gst_element_set_state(pipeline, _STATE_NULL)


if __name__ == "__main__":
    main()
