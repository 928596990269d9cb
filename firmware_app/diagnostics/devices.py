"""Enumerates local cameras and ports, without sending anything to them."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from serial.tools.list_ports import comports

from firmware_app.camera.subprocess_sources import list_rpicams

# A Raspberry Pi's internal V4L2 nodes: ISP, codecs and CSI receivers.
_NON_CAMERA_NODES = re.compile("bcm2835|pispbe|rpivid|rp1-cfe|unicam|hevc")
_PROTOCOL_BY_USB_VENDOR = {0x1FFB: "maestro", 0x2341: "firmata"}


class DeviceInfo(NamedTuple):
    """A camera or port. `address` is its value for `camera.source` or `gimbal.port`."""

    address: str
    name: str
    protocol: str | None = None  # for a port, the most likely protocol


def list_cameras(sysfs: Path = Path("/sys")) -> list[DeviceInfo]:
    """List Raspberry Pi CSI cameras, then Jetson CSI and V4L2 cameras."""
    stable_paths = _read_stable_paths("/dev/v4l/by-id")
    devices = list[DeviceInfo]()
    for node in sorted(sysfs.glob("class/video4linux/video*")):
        name, index = ((node / f).read_text(errors="replace").strip() for f in ("name", "index"))
        if name.startswith("vi-output"):
            sensor_index = sum("jetson" in each.address for each in devices)
            devices.append(DeviceInfo(f"jetson:{sensor_index}", name))
        elif index == "0" and not _NON_CAMERA_NODES.search(name):
            devices.append(DeviceInfo(stable_paths.get(path := f"/dev/{node.name}", path), name))
    listing = list_rpicams() if shutil.which("rpicam-vid") else ""
    sensors = re.findall(r"(?m)^(\d+) : (\w+)", listing)
    return [DeviceInfo(f"rpicam:{number}", name) for number, name in sensors] + devices


def list_ports(sysfs: Path = Path("/sys")) -> list[DeviceInfo]:
    """List serial ports, the GPIO header's I2C buses, and PWM chips."""
    stable_paths = _read_stable_paths("/dev/serial/by-id")
    devices = [
        DeviceInfo(
            stable_paths.get(each.device, each.device),
            each.description,
            _PROTOCOL_BY_USB_VENDOR.get(each.vid or 0),
        )
        for each in comports()
    ]
    buses = sysfs.glob("class/i2c-dev/i2c-[17]")
    chips = sysfs.glob("class/pwm/pwmchip*")
    devices += [DeviceInfo(f"/dev/{bus.name}", "I2C bus", "pca9685") for bus in sorted(buses)]
    return devices + [DeviceInfo(str(chip), "PWM pins", "pwm") for chip in sorted(chips)]


def _read_stable_paths(directory: str) -> dict[str, str]:
    """Map device nodes to their udev by-id symlinks, which survive replugging."""
    return {str(link.resolve()): str(link) for link in Path(directory).glob("*")}
