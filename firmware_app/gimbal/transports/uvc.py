"""The UVC transport, which uses a webcam's V4L2 controls."""

import json
from functools import cache

from firmware_app.camera.controls import V4L2_CONTROL, VIDIOC_S_CTRL, V4l2Controls
from firmware_app.gimbal.transports.base import RegisterTransport, StopHandle, build_open_error


class UvcTransport(RegisterTransport):
    """A key is a V4L2 control ID. A write sets consecutive controls, beginning at the key."""

    def __init__(self, name: str) -> None:
        try:
            self._controls = V4l2Controls(name)
        except OSError as error:
            enoent_hint = "Check the cable; `followcam doctor` lists the cameras."
            raise build_open_error(name, error, "video", enoent_hint) from error
        self._query_range = cache(self._controls.query_range)

    def write_register(self, key: int, values: list[int]) -> None:
        if supported := self._filter_supported(key, values):
            self._controls.set_values(supported)

    def read_register(self, key: int, count: int) -> list[int]:
        """Returns the minimum, maximum and step, and the current value if `count` is 4."""
        if not (limits := self._query_range(key)):
            return []
        return [*limits, self._controls.get_value(key)] if count > len(limits) else [*limits]

    def close(self) -> None:
        self._controls.close()

    def get_stop_handle(self, stop: list[bytes]) -> StopHandle:
        lines = map(json.loads, b"".join(stop).splitlines())
        packets = [
            V4L2_CONTROL.pack(*item)
            for _, key, values in lines
            for item in self._filter_supported(key, values).items()
        ]
        return StopHandle(self._controls.descriptor, packets, VIDIOC_S_CTRL)

    def _filter_supported(self, key: int, values: list[int]) -> dict[int, int]:
        controls = enumerate(values, key)
        return {control: value for control, value in controls if self._query_range(control)}
