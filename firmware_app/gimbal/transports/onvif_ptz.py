"""ONVIF move and stop requests, for cameras that implement only part of the PTZ service."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from xml.sax.saxutils import escape

from firmware_app.errors import FollowcamError, LoginError
from firmware_app.gimbal.transports.soap import SCHEMA, OnvifCamera, OnvifError

_MOVE_TIMEOUT = "PT1S"  # some cameras refuse a fraction of a second
_MAX_PROBE_INTERVAL = 63  # requests


class _Fallback:
    """Sends the first variant of a request that the camera accepts.

    A refusal may be transient, so the preferred variants are retried with exponential backoff.
    """

    def __init__(self, send: Callable[[str], object]) -> None:
        self._send = send
        self._accepted_index = 0
        self._probe_interval = 0
        self._requests_until_probe = 0

    def send_request(self, variants: Sequence[str]) -> None:
        """`variants` is in order of preference. Raises the last refusal if all are refused."""
        is_probe = self._requests_until_probe <= 0
        self._requests_until_probe -= 1
        first_index = 0 if is_probe else self._accepted_index
        indices = sorted(range(len(variants)), key=lambda index: index != first_index)
        for index in indices:
            try:
                self._send(variants[index])
                break
            except OnvifError:
                if index == indices[-1]:
                    raise
        if index != self._accepted_index:
            self._accepted_index = index
            self._requests_until_probe = self._probe_interval = 0
        elif is_probe:
            self._probe_interval = min(2 * self._probe_interval + 1, _MAX_PROBE_INTERVAL)
            self._requests_until_probe = self._probe_interval


class PtzClient:
    """Sends ContinuousMove and Stop, omitting optional elements that the camera rejects."""

    def __init__(self, camera: OnvifCamera) -> None:
        self.camera = camera
        self._moves = _Fallback(partial(camera.call_service, "PTZ", "ContinuousMove"))
        self._stops = _Fallback(partial(camera.call_service, "PTZ", "Stop"))
        timeouts = [_MOVE_TIMEOUT]
        with contextlib.suppress(FollowcamError):  # the camera can be driven without its options
            token = camera.configuration_token
            options = camera.call_service("PTZ", "GetConfigurationOptions", token)
            timeouts.append(options.findtext(".//{*}PTZTimeout/{*}Min") or _MOVE_TIMEOUT)
        self._timeouts = [f"<Timeout>{escape(text)}</Timeout>" for text in dict.fromkeys(timeouts)]

    def send_velocity(self, pan: float, tilt: float, zoom: float) -> None:
        """Each speed is from -1 to 1. `Zoom` and `Timeout` are omitted if they are refused."""
        pan_tilt = f'<PanTilt xmlns="{SCHEMA}" x="{pan:g}" y="{tilt:g}"/>'
        self._moves.send_request(
            [
                f"{self.camera.profile_token}<Velocity>{pan_tilt}{zoom_element}</Velocity>{timeout}"
                for zoom_element in (f'<Zoom xmlns="{SCHEMA}" x="{zoom:g}"/>', "")
                for timeout in (*self._timeouts, "")
            ]
        )

    def send_stop(self) -> None:
        """Sends zero velocity and then `Stop`, since a camera may implement only one of them.

        Raises FollowcamError if neither is accepted.
        """
        pan_tilt = f"{self.camera.profile_token}<PanTilt>true</PanTilt>"
        errors = []
        for send in (
            partial(self.send_velocity, 0, 0, 0),
            partial(self._stops.send_request, [f"{pan_tilt}<Zoom>true</Zoom>", pan_tilt]),
        ):
            try:
                send()
            except LoginError:
                raise
            except FollowcamError as error:
                errors.append(error)
        if len(errors) == 2:
            raise errors[0]
