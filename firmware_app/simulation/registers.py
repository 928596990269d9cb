"""Emulators of register-based devices (I2C, sysfs PWM and UVC), following their data sheets."""

import json
import math
from collections import defaultdict
from typing import Any

from firmware_app.simulation.mechanics import MAX_ZOOM, Mechanics

_US_PER_DEG = 10.5


class RegisterDevice:
    """A register file, initially in its power-on state."""

    def __init__(self, mechanics: Mechanics) -> None:
        self._mechanics = mechanics
        self.registers: dict[Any, int] = defaultdict(int)
        self.stuck_readings: dict[int, int] = {}  # by webcam control: what it always returns

    def handle_request(self, line: bytes) -> bytes:
        """Execute a JSON line of [operation, key, count or values]. Only a read has a reply."""
        operation, key, argument = json.loads(line)
        if operation == "get":
            return f"{json.dumps([key, self.read(key, argument)])}\n".encode()
        self.write(key, argument)
        return b""

    def write(self, key: Any, values: list[int]) -> None:
        self.registers.update(enumerate(values, key))

    def read(self, key: Any, count: int) -> list[int]:
        return [self.registers[key + index] for index in range(count)]

    def _read_word(self, key: int) -> int:
        return self.registers[key] + 256 * self.registers[key + 1]


class Pca9685Emulator(RegisterDevice):
    """A PCA9685 PWM controller. It starts asleep at 200 Hz, with auto-increment off."""

    def __init__(self, mechanics: Mechanics) -> None:
        super().__init__(mechanics)
        self.registers.update({0x00: 0x11, 0xFE: 30, 0x09: 0x10, 0x0D: 0x10})

    def write(self, key: int, values: list[int]) -> None:
        if key != 0xFE or self.registers[0] & 0x10:
            super().write(key, values if self.registers[0] & 0x20 else values[-1:])
        self.registers[0] &= 0x7F
        for axis in (0, 1):
            on = self._read_word(6 + 4 * axis)
            off = self._read_word(8 + 4 * axis)
            if off < 0x1000 and not self.registers[0] & 0x10:
                pulse_us = (off - on) % 4096 * (self.registers[0xFE] + 1) / 25
                self._mechanics.send_command(axis, "goal", (pulse_us - 1500) / _US_PER_DEG)

    def read(self, key: int, count: int) -> list[int]:
        return (
            super().read(key, count) if self.registers[0] & 0x20 else [self.registers[key]] * count
        )


class PimoroniEmulator(RegisterDevice):
    """A Pimoroni Pan-Tilt HAT: an enable bit and a pulse width in microseconds per servo."""

    def write(self, key: int, values: list[int]) -> None:
        super().write(key, values)
        for axis in (0, 1):
            if self.registers[0] >> axis & 1:
                self._mechanics.send_command(
                    axis, "goal", (self._read_word(1 + 2 * axis) - 1450) * 180 / 1750
                )


class PwmEmulator(RegisterDevice):
    """A sysfs PWM chip. It raises OSError where the kernel would."""

    channels = 2  # 4 on a Pi 5, whose servos are on the last two

    def write(self, key: str, values: list[int]) -> None:
        if key == "export":
            self.registers.update(
                {f"pwm{values[0]}/{n}": 0 for n in ("period", "duty_cycle", "enable")}
            )
            return
        channel = key.partition("/")[0]
        updated = self.registers | {key: values[0]}
        period, duty, is_on = (
            updated[f"{channel}/{n}"] for n in ("period", "duty_cycle", "enable")
        )
        if key not in self.registers or duty > period or not period:
            raise OSError(22, "Invalid argument")
        axis = int(channel[3:]) - self.channels + 2
        self.registers[key] = values[0]
        if is_on and duty and axis >= 0:
            self._mechanics.send_command(axis, "goal", (duty / 1000 - 1500) / _US_PER_DEG)

    def read(self, key: str, count: int) -> list[int]:
        return [self.channels] if key == "npwm" else [self.registers[key]] * (key in self.registers)


class UvcEmulator(RegisterDevice):
    """A UVC webcam with absolute pan and tilt in whole degrees, and a zoom."""

    ranges = {  # noqa: RUF012
        0x9A0908: (-468000, 468000, 3600),
        0x9A0909: (-324000, 324000, 3600),
        0x9A090D: (100, 500, 1),
    }

    def write(self, key: int, values: list[int]) -> None:
        for control, value in enumerate(values, key):
            self.registers[control] = value
            if control == 0x9A090D:
                self._mechanics.zoom = MAX_ZOOM ** ((value - 100) / 400)
            elif control in (0x9A0908, 0x9A0909):
                self._mechanics.send_command(control - 0x9A0908, "goal", value / 3600)
            elif control in self.ranges:
                self._mechanics.send_command(control - 0x9A0920, "throttle", value / 30)

    def read(self, key: int, count: int) -> list[int]:
        if key not in self.ranges:
            return []
        if key == 0x9A090D:
            value = 100 + 400 * math.log(self._mechanics.zoom, MAX_ZOOM)
        else:
            shaft_deg = self._mechanics.motors[key % 2].shaft_deg
            value = 3600 * shaft_deg / self._mechanics.motor_spec.servo_gain
        return [*self.ranges[key], self.stuck_readings.get(key, round(value))][:count]


class UvcSpeedEmulator(UvcEmulator):
    """A UVC webcam with pan and tilt speed controls, and a zoom."""

    ranges = {0x9A0920: (-1, 30, 1), 0x9A0921: (-1, 30, 1), 0x9A090D: (100, 500, 1)}  # noqa: RUF012


REGISTER_DEVICES = {
    "pca9685": Pca9685Emulator,
    "pimoroni": PimoroniEmulator,
    "pwm": PwmEmulator,
    "uvc": UvcEmulator,
    "uvc-speed": UvcSpeedEmulator,
}
