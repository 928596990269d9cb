"""The 40-pin header's I2C bus and PWM chip on each SBC, with a simulated sysfs."""

import errno
from pathlib import Path

import pytest
from click.testing import CliRunner
from smbus2 import smbus2

from firmware_app.cli.main import main
from firmware_app.errors import FollowcamError
from firmware_app.gimbal.port import open_port
from firmware_app.gimbal.settings import GimbalSettings

ORIN_NANO = b"nvidia,p3768-0000+p3767-0005\0nvidia,p3767-0005\0nvidia,tegra234\0"
PI_5 = b"raspberrypi,5-model-b\0brcm,bcm2712\0"


@pytest.fixture
def sysfs(monkeypatch, tmp_path):
    monkeypatch.setattr("firmware_app.gimbal.gpio_header.SYSFS", tmp_path)
    return tmp_path


def write_device_tree(sysfs, compatible):
    (directory := sysfs / "firmware/devicetree/base").mkdir(parents=True)
    (directory / "compatible").write_bytes(compatible)


def add_pwm_chip(sysfs, number, device, channel_count):
    (chip := sysfs / f"class/pwm/pwmchip{number}").mkdir(parents=True)
    (chip / "npwm").write_text(f"{channel_count}\n")
    (chip / "device").symlink_to(sysfs / "devices" / device)
    return str(chip)


@pytest.mark.parametrize("name", ["pca9685", "pimoroni"])
@pytest.mark.parametrize(
    ("compatible", "expected"),
    [(ORIN_NANO, "/dev/i2c-7"), (PI_5, "/dev/i2c-1")],
    ids=["orin", "pi"],
)
def test_default_i2c_bus_is_that_of_the_header(sysfs, name, compatible, expected):
    write_device_tree(sysfs, compatible)
    assert GimbalSettings(protocol=name).port == expected
    assert GimbalSettings(protocol=name, port="/dev/i2c-3").port == "/dev/i2c-3"


def test_setup_offers_the_i2c_bus_of_an_orin(sysfs):
    write_device_tree(sysfs, ORIN_NANO)
    result = CliRunner().invoke(main, ["setup", "--camera", "0", "--protocol", "pca9685"], "")
    assert "1. /dev/i2c-7" in result.output


def test_address_claimed_by_a_kernel_driver_is_not_blamed_on_wiring(sysfs, monkeypatch, closing):
    def handle_ioctl(descriptor, request, argument):
        if request == smbus2.I2C_SLAVE:
            raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(smbus2, "ioctl", handle_ioctl)
    write_device_tree(sysfs, ORIN_NANO)
    Path("bus").touch()
    port = closing(open_port(GimbalSettings(protocol="pca9685", port="bus")))
    with pytest.raises(FollowcamError, match=r"kernel driver has claimed address 0x40.*i2c-7"):
        port.read_register(0, 1)


def test_pi_5_header_pwm_is_found_and_internal_chips_are_refused(sysfs):
    internal_chip = add_pwm_chip(sysfs, 0, "107d517a80.pwm", 2)
    fan_chip = add_pwm_chip(sysfs, 6, "1f0009c000.pwm", 4)
    with pytest.raises(FollowcamError, match=r"not connected to the 40-pin header.*dtoverlay"):
        open_port(GimbalSettings(protocol="pwm", port=fan_chip))
    header_chip = add_pwm_chip(sysfs, 2, "1f00098000.pwm", 4)
    with pytest.raises(FollowcamError, match=f"set it to {header_chip}"):
        open_port(GimbalSettings(protocol="pwm", port=internal_chip))
    assert (settings := GimbalSettings(protocol="pwm")).port == header_chip
    assert open_port(settings).read_register("npwm", 1) == [4]


def test_pwm_chip_with_one_channel_is_refused_with_an_alternative(sysfs):
    chip = add_pwm_chip(sysfs, 0, "3280000.pwm", 1)
    with pytest.raises(FollowcamError, match=r"has one channel.*pca9685"):
        open_port(GimbalSettings(protocol="pwm", port=chip))
