"""I2C, PWM and V4L2 transports, down to system calls that reach an emulated chip."""

import atexit
import ctypes
import errno
import struct
import subprocess
from pathlib import Path

import pytest
from smbus2 import smbus2

from firmware_app.camera import controls
from firmware_app.camera.settings import CameraSettings
from firmware_app.camera.usb import _set_focus_and_exposure
from firmware_app.gimbal import watchdog
from firmware_app.gimbal.link import GimbalLink
from firmware_app.gimbal.port import open_port
from firmware_app.gimbal.protocol import Command
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.mechanics import Mechanics, MotorSpec
from firmware_app.simulation.registers import REGISTER_DEVICES
from testing.daemon_harness import wait_until

V4L2_ABI_SOURCE = """
#include <stddef.h>
#include <stdio.h>
#include <linux/videodev2.h>
int main(void) {
    size_t all[] = {VIDIOC_S_CTRL, VIDIOC_G_CTRL, VIDIOC_QUERYCTRL, VIDIOC_S_EXT_CTRLS,
        offsetof(struct v4l2_queryctrl, minimum), offsetof(struct v4l2_queryctrl, flags),
        sizeof(struct v4l2_ext_control), offsetof(struct v4l2_ext_control, value),
        offsetof(struct v4l2_ext_controls, controls), V4L2_CID_PAN_ABSOLUTE, V4L2_CID_PAN_SPEED,
        V4L2_CID_ZOOM_ABSOLUTE, V4L2_CID_EXPOSURE_AUTO_PRIORITY, V4L2_CID_FOCUS_ABSOLUTE,
        V4L2_CID_FOCUS_AUTO};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) printf("%zu ", all[i]);
}
"""


@pytest.fixture
def kernel(monkeypatch, program):
    """Returns a function that attaches an emulated chip to the file `device`."""
    source = V4L2_ABI_SOURCE.encode()
    subprocess.run([program("cc"), "-xc", "-", "-o", "abi"], input=source, check=True)
    s_ctrl, g_ctrl, queryctrl, s_ext_ctrls, *abi = map(
        int, subprocess.check_output("./abi").split()
    )
    minimum_offset, flags_offset, item_bytes, value_offset, items_offset, *control_ids = abi
    assert control_ids == [0x9A0908, 0x9A0920, 0x9A090D, 0x9A0903, 0x9A090A, 0x9A090C]
    Path("device").touch()

    def attach_chip(name, address=None, mechanics=None):
        chip = REGISTER_DEVICES[name](mechanics or Mechanics(MotorSpec(servo_gain=1)))
        addresses = []

        def handle_i2c_ioctl(_, request, argument):
            if request == smbus2.I2C_SLAVE:
                addresses.append(argument)
            elif request == smbus2.I2C_SMBUS and addresses[-1] != address:
                raise OSError(errno.EREMOTEIO, "Remote I/O error")
            elif request == smbus2.I2C_SMBUS:
                block = argument.data.contents.block
                count = {smbus2.I2C_SMBUS_BYTE_DATA: 1, smbus2.I2C_SMBUS_WORD_DATA: 2}.get(
                    argument.size
                )
                span = slice(count) if count else slice(1, block[0] + 1)
                if argument.read_write == smbus2.I2C_SMBUS_READ:
                    block[span] = chip.read(argument.command, len(block[span]))
                else:
                    chip.write(argument.command, block[span])

        def handle_v4l2_ioctl(_, request, data):
            assert len(data) == request >> 16 & 0x3FFF
            control, value = struct.unpack_from("Ii", data)
            if request == s_ext_ctrls:
                items = ctypes.string_at(
                    struct.unpack_from("P", data, items_offset)[0], value * item_bytes
                )
                for offset in range(0, len(items), item_bytes):
                    item = items[offset : offset + item_bytes]
                    handle_v4l2_ioctl(_, s_ctrl, item[:4] + item[value_offset : value_offset + 4])
            elif control not in chip.ranges:
                raise OSError(errno.EINVAL, "Invalid argument")
            elif request == s_ctrl:
                chip.write(control, [value])
            elif request == queryctrl:
                limits = struct.pack("3i", *chip.ranges[control])
                return (
                    (data[:minimum_offset] + limits)
                    .ljust(flags_offset, b"\1")
                    .ljust(len(data), b"\0")
                )
            elif request == g_ctrl:
                return struct.pack("Ii", control, chip.read(control, 4)[3])
            return data

        monkeypatch.setattr(smbus2, "ioctl", handle_i2c_ioctl)
        monkeypatch.setattr(controls, "fcntl", type("", (), {"ioctl": handle_v4l2_ioctl}))
        monkeypatch.setattr(watchdog, "fcntl", controls.fcntl)
        return chip

    return attach_chip


def get_setpoints(mechanics):
    mechanics.run_until(mechanics.time_s + 0.05)
    return [motor.goal_deg or motor.commanded_deg_s for motor in mechanics.motors]


@pytest.mark.parametrize(
    ("name", "address"), [("pca9685", 0x40), ("pimoroni", 0x15), ("uvc", None)]
)
def test_goal_is_written_to_chip_and_read_back(kernel, closing, name, address):
    kernel(name, address, mechanics := Mechanics(MotorSpec(servo_gain=1)))
    (link := closing(GimbalLink(GimbalSettings(protocol=name, port="device")))).start()
    expected = pytest.approx((20, -10), abs=0.5)
    wait_until(lambda: link.send_command(Command(20, -10)) or get_setpoints(mechanics) == expected)
    wait_until(
        lambda: get_setpoints(mechanics) and link.feedback and link.feedback.pose == expected
    )


def test_wrong_i2c_address_is_a_fault(kernel, closing):
    kernel("pca9685", 0x41)
    settings = GimbalSettings(protocol="pca9685", port="device", options={"address": "0x42"})
    (link := closing(GimbalLink(settings))).start()
    assert "Nothing answers at address 0x42" in wait_until(lambda: link.fault)


def test_pimoroni_registers_match_vendor_library(kernel, closing):
    from pantilthat.pantilt import PanTilt

    reference = kernel("pimoroni", 0x15)
    hat = PanTilt(enable_lights=False, idle_timeout=0, i2c_bus=closing(smbus2.SMBus("device")))
    hat.pan(36)
    hat.tilt(-18)
    atexit.unregister(hat._atexit)
    actual = kernel("pimoroni", 0x15)
    settings = GimbalSettings(protocol="pimoroni", port="device")
    closing(open_port(settings)).write(settings.build_protocol().move(Command(36, -18)))
    assert (actual.read(1, 4), actual.registers[0]) == (
        reference.read(1, 4),
        reference.registers[0] & 3,
    )


def test_watchdog_stops_webcam_by_ioctl(kernel, closing):
    chip = kernel("uvc-speed", None, mechanics := Mechanics(MotorSpec()))
    settings = GimbalSettings(protocol="uvc-speed", port="device")
    handle = closing(open_port(settings)).get_stop_handle([settings.build_protocol().stop()])
    chip.write(0x9A0920, [9, 9])
    assert all(get_setpoints(mechanics))
    watchdog._send_stops(handle.descriptor, handle.ioctl, handle.packets)
    assert get_setpoints(mechanics) == [0, 0]


def test_webcam_frame_rate_is_fixed_and_focus_unchanged_unless_configured(kernel):
    chip = kernel("uvc")
    chip.ranges = dict.fromkeys((0x9A0903, 0x9A090A, 0x9A090C), (0, 1, 1))
    chip.write = lambda key, values: chip.registers.update({key: values[0]})
    _set_focus_and_exposure(Path("device"), CameraSettings())
    assert chip.registers == {0x9A0903: 0}
    _set_focus_and_exposure(Path("device"), CameraSettings(focus="far", exposure="long"))
    assert chip.registers == {0x9A0903: 1, 0x9A090C: 0, 0x9A090A: 0}


def test_pwm_channels_are_initialized_and_enabled(closing, tmp_path):
    settings = GimbalSettings(protocol="pwm", port=str(tmp_path / "chip"))
    (link := closing(GimbalLink(settings))).start()
    assert "dtoverlay=pwm-2chan" in wait_until(lambda: link.fault)
    for name in ("period", "duty_cycle", "enable"):
        for channel in (2, 3):
            (tmp_path / f"staging/pwm{channel}").mkdir(parents=True, exist_ok=True)
            (tmp_path / f"staging/pwm{channel}/{name}").write_text("0")
    (tmp_path / "staging/npwm").write_text("4\n")
    (tmp_path / "staging").rename(tmp_path / "chip")
    wait_until(lambda: link.send_command(Command(20, -10)) or link.feedback)
    link.close()
    files = ("pwm2/period", "pwm2/duty_cycle", "pwm3/duty_cycle", "pwm3/enable")
    contents = [(tmp_path / "chip" / name).read_text() for name in files]
    assert contents == ["20000000", "1710000", "1395000", "1"]
