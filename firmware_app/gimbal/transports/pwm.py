"""The sysfs PWM transport."""

from pathlib import Path

from firmware_app.errors import FollowcamError
from firmware_app.gimbal.gpio_header import find_header_port, is_internal_pwm
from firmware_app.gimbal.transports.base import RegisterTransport, build_open_error

_OVERLAY_HINT = "On a Pi, add `dtoverlay=pwm-2chan` to /boot/firmware/config.txt, and reboot."


class PwmTransport(RegisterTransport):
    """A chip under /sys/class/pwm. A key is the relative path of one of its files."""

    def __init__(self, name: str) -> None:
        self._directory = Path(name)
        if is_internal_pwm(self._directory):
            header = find_header_port("pwm")
            advice = f"Remove gimbal.port, or set it to {header}." if header else _OVERLAY_HINT
            raise FollowcamError(f"{name} is not connected to the 40-pin header. {advice}")
        try:
            if int((self._directory / "npwm").read_text()) < 2:
                raise FollowcamError(
                    f"{name} has one channel, as on a Jetson Orin, and `protocol: pwm` needs two. "
                    "Connect the servos to a PCA9685 board, and set gimbal.protocol to pca9685."
                )
            (self._directory / "export").open("a").close()
        except OSError as error:
            raise build_open_error(name, error, "gpio", _OVERLAY_HINT) from error

    def write_register(self, key: str, values: list[int]) -> None:
        (self._directory / key).write_text(str(values[0]))

    def read_register(self, key: str, count: int) -> list[int]:
        try:
            return [int((self._directory / key).read_text())]
        except FileNotFoundError:  # its channel is not exported
            return []

    def close(self) -> None:
        """Leaves the pulses on, or the camera would drop."""
