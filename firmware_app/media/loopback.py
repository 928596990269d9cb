"""Writes to a v4l2loopback device, which other programs open as a webcam."""

import fcntl
import os
import struct

from firmware_app.media.h264 import RawFrame

# From linux/videodev2.h, for 64-bit platforms.
_VIDIOC_S_FMT = 0xC0D05605
_BUF_TYPE_VIDEO_OUTPUT = 2
_FIELD_NONE = 1
_COLORSPACE_REC709 = 3
_PIX_FMT_PRIV_MAGIC = 0xFEEDCAFE
_QUANTIZATION_LIM_RANGE = 2
_YCBCR_ENCODINGS = {"smpte170m": 1, "bt709": 2}


class LoopbackDevice:
    """Writes I420 frames, and reopens the device after an error or a change of format."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = -1
        self._format = b""
        self.fault: str | None = None

    def write(self, frame: RawFrame) -> None:
        height_px = len(frame.data) * 2 // 3
        width_px = frame.data.shape[1]
        layout = width_px, height_px, b"YU12", _FIELD_NONE, width_px, frame.data.nbytes
        encoding = _YCBCR_ENCODINGS[frame.matrix]
        colours = _COLORSPACE_REC709, _PIX_FMT_PRIV_MAGIC, 0, encoding, _QUANTIZATION_LIM_RANGE
        requested = struct.pack("I4x2I4s8I156x", _BUF_TYPE_VIDEO_OUTPUT, *layout, *colours)
        try:
            if requested != self._format:
                self.close()
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
                # While the device has a reader, it keeps its size and returns that.
                if fcntl.ioctl(self._descriptor, _VIDIOC_S_FMT, requested)[8:20] != requested[8:20]:
                    raise OSError(0, "a reader has it open at a different frame size")
            os.write(self._descriptor, frame.data)
            self._format = requested
            self.fault = None
        except OSError as error:
            self.close()
            self.fault = (
                f"Cannot write to {self._path}: {error.strerror}. It must be a v4l2loopback "
                "device, and hardware codecs use the low numbers. Run `sudo modprobe v4l2loopback "
                "video_nr=50 exclusive_caps=1`, and set output.publish to /dev/video50."
            )

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1
        self._format = b""
