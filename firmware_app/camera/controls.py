"""A V4L2 device's controls, such as focus and pan."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Mapping

# ioctl request codes and structures from linux/videodev2.h, for 64-bit platforms.
VIDIOC_S_CTRL = 0xC008561C
_VIDIOC_G_CTRL = 0xC008561B
_VIDIOC_QUERYCTRL = 0xC0445624
_VIDIOC_S_EXT_CTRLS = 0xC0205648
V4L2_CONTROL = struct.Struct("Ii")
_V4L2_QUERYCTRL = struct.Struct("I36x3i4xI8x")
_V4L2_EXT_CONTROL = struct.Struct("=I8xi4x")
_V4L2_EXT_CONTROLS = struct.Struct("II16xP")
_FLAG_DISABLED = 1


class V4l2Controls:
    """Reads and writes the integer controls of a V4L2 device, by control id."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def query_range(self, control: int) -> tuple[int, int, int] | None:
        """Return the minimum, maximum and step, or None if `control` is absent or disabled."""
        request = _V4L2_QUERYCTRL.pack(control, 0, 0, 0, 0)
        try:
            reply = fcntl.ioctl(self.descriptor, _VIDIOC_QUERYCTRL, request)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOTTY):
                return None
            raise
        _, minimum, maximum, step, flags = _V4L2_QUERYCTRL.unpack(reply)
        return None if flags & _FLAG_DISABLED else (minimum, maximum, max(step, 1))

    def get_value(self, control: int) -> int:
        reply = fcntl.ioctl(self.descriptor, _VIDIOC_G_CTRL, V4L2_CONTROL.pack(control, 0))
        return int(V4L2_CONTROL.unpack(reply)[1])

    def set_values(self, values: Mapping[int, int]) -> None:
        """Set controls in one ioctl. UVC pan and tilt would otherwise overwrite each other."""
        packed = b"".join(_V4L2_EXT_CONTROL.pack(*item) for item in values.items())
        buffer = ctypes.create_string_buffer(packed)
        request = _V4L2_EXT_CONTROLS.pack(0, len(values), ctypes.addressof(buffer))
        fcntl.ioctl(self.descriptor, _VIDIOC_S_EXT_CTRLS, request)

    def close(self) -> None:
        os.close(self.descriptor)
