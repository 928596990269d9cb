"""Finds the I2C bus and the PWM chip of the SBC's 40-pin header, whose numbers vary."""

import contextlib
from pathlib import Path

SYSFS = Path("/sys")
_ORIN = b"nvidia,tegra234"
_PI_5_HEADER_PWM = "1f00098000.pwm"
_PI_5_INTERNAL_PWMS = "107d517a80.pwm", "1f0009c000.pwm"  # the second drives the fan


def _get_device_name(chip: Path) -> str:
    return (chip / "device").resolve().name


def find_header_port(transport: str) -> str | None:
    """Returns the header's device for `transport`, or None if `default_port` applies."""
    if transport == "i2c":
        with contextlib.suppress(OSError):  # no device tree
            if _ORIN in (SYSFS / "firmware/devicetree/base/compatible").read_bytes():
                return "/dev/i2c-7"
    elif transport == "pwm":
        for chip in SYSFS.glob("class/pwm/pwmchip*"):
            if _get_device_name(chip) == _PI_5_HEADER_PWM:
                return str(chip)
    return None


def is_internal_pwm(chip: Path) -> bool:
    return _get_device_name(chip) in _PI_5_INTERNAL_PWMS
