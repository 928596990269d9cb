"""The I2C transport."""

import errno
import time
from collections.abc import Callable
from typing import Any

from smbus2 import SMBus

from firmware_app.errors import FollowcamError
from firmware_app.gimbal.gpio_header import find_header_port
from firmware_app.gimbal.transports.base import RegisterTransport, build_open_error

# The values that Pimoroni's library uses for its HAT:
_ATTEMPT_COUNT = 10
_RETRY_DELAY_S = 0.01


class I2cTransport(RegisterTransport):
    """SMBus block transfers to one chip, with retries. A key is a register address."""

    def __init__(self, name: str, address: int) -> None:
        self._name = name
        self._address = address
        try:
            self._bus = SMBus(name)
        except OSError as error:
            enoent_hint = "On a Pi, run `sudo raspi-config nonint do_i2c 0`."
            raise build_open_error(name, error, "i2c", enoent_hint) from error

    def write_register(self, key: int, values: list[int]) -> None:
        self._run_transfer(self._bus.write_i2c_block_data, key, values)

    def read_register(self, key: int, count: int) -> list[int]:
        return list(self._run_transfer(self._bus.read_i2c_block_data, key, count))

    def close(self) -> None:
        self._bus.close()

    def _run_transfer(self, transfer: Callable[..., Any], key: int, data: object) -> Any:
        location = f"address {self._address:#x} on {self._name}"
        message = f"Nothing answers at {location}. Check the board's 3.3 V, ground, SDA and SCL."
        for _ in range(_ATTEMPT_COUNT):
            try:
                return transfer(self._address, key, data)
            except OSError as error:
                if error.errno == errno.EBUSY:
                    message = (
                        f"A kernel driver has claimed {location}. "
                        "Check gimbal.port, or give the board another address."
                    )
            time.sleep(_RETRY_DELAY_S)
        if (header_bus := find_header_port("i2c")) not in (None, self._name):
            message += f" Pins 3 and 5 of this computer are {header_bus}."
        raise FollowcamError(message)
