"""The firmware of a simulated gimbal: power state, frame parsing and protocol state."""

import re

from firmware_app.simulation.mechanics import Mechanics
from firmware_app.simulation.protocol_emulators import EMULATORS, SONY_EMULATOR
from firmware_app.simulation.registers import REGISTER_DEVICES

_TURNAROUND_S = 0.002


class FirmwareEmulator:
    """Parses received bytes into frames, drives the motors, and returns the replies."""

    def __init__(
        self, protocol: str, mechanics: Mechanics, silent: bool = False, over: str = ""
    ) -> None:
        """Start powered and booted. `silent` drops replies, unless the protocol always replies."""
        self.mechanics = mechanics
        self.silent = silent
        self._protocol = protocol
        self.over = over
        self._emulator = SONY_EMULATOR if over == "sony" else EMULATORS[protocol]
        self.rejected_bytes = 0
        self.collisions = 0
        self.rejected_command_count = 0
        self.baud: int | None = None  # set on a simulated clock, to model transmission time
        self._transmitting_until_s = 0.0

        # Variants, for a test to set.
        self.boot_s = self._emulator.boot_s
        self.report_scale: tuple[float, float] = (1, 1)  # on a speed head's feedback
        self.counts_per_deg = 13.33  # VISCA
        self.nibbles = (4, 4)  # VISCA
        self.mounting = 1  # SIYI: 1 suspended, 2 standing on its base
        self.reports_zoom = True
        self.zoom_from_zero = False  # Pelco-D: 0 at 1x, not zoom / max zoom as in the manual
        self.servos_powered = True  # Waveshare, whose board also runs from USB
        self.is_in_menu = False  # VISCA
        # SimpleBGC; and STorM32's newer firmware:
        self.board_version = 36
        self.has_encoders = True
        self.gyro_drift_deg = 0.0  # of earth-frame yaw: those two, and MAVLink
        self.errors: dict[int, int] = {}  # by axis, a bus servo's error byte
        self.overrides = 0  # count of MAVLink rates or SIYI zooms, which preempt other control

        self.powered = True
        self._booted_s: float | None = None  # when booting ends; None once booted
        self._reset_state()
        self.addressed = True
        self.streaming = True
        self.pulsing = True

    def _reset_state(self) -> None:
        self._buffer = b""
        self.enabled: set[int] = set()  # axes, for devices that need initialization to move
        self.goals_deg: dict[int, float] = {}  # retained by a bus servo with torque off
        # VISCA, MAVLink, Maestro:
        self.addressed = False
        self.streaming = False
        self.pulsing = False
        self.primary_control = (0, 0)  # MAVLink: the controlling system and component IDs
        self.read_deg = (-179.956, 179.956)  # Waveshare: a count of 0, until the servos are read
        self.busy_until_s = [0.0, 0.0]  # VISCA's two command buffers
        self.sequence: int | None = None  # of Sony's header, once it has been reset
        self.accepts_rc_input = True  # SimpleBGC
        self.chip = (
            REGISTER_DEVICES[self._protocol](self.mechanics)
            if self._protocol in REGISTER_DEVICES
            else None
        )

    def set_power(self, is_on: bool) -> None:
        """Switch the gimbal's supply. The port stays open, as a USB adapter's does."""
        if is_on and not self.powered:
            self._booted_s = self.mechanics.time_s + self.boot_s
        elif self.powered and not is_on:
            self._reset_state()
            self.drive_axes("rate", 0, 0)  # queued after any pending commands
            self.mechanics.zoom_direction = 0
            for motor in self.mechanics.motors:
                motor.apply_command("rate", 0)
                motor.speed_deg_s = 0.0
        self.powered = is_on

    def handle_bytes(self, data: bytes) -> bytes:
        """Process `data` and return any replies. Parsing resynchronizes after a corrupt frame."""
        emulator = self._emulator
        if not self.powered:
            return b""
        if self._booted_s is not None and self.mechanics.time_s < self._booted_s:
            self._buffer = (self._buffer + data)[: emulator.queued_bytes]
            return b""
        if self.mechanics.time_s < self._transmitting_until_s - _TURNAROUND_S:
            self.collisions += 1
            return b""
        replies = (
            emulator.run_idle_task(self)
            if self._booted_s is None
            else emulator.banner * (not self.over)
        )
        self._booted_s = None
        self._buffer += data
        while match := re.search(emulator.start_pattern, self._buffer, re.DOTALL):
            end = match.end() + emulator.count_remaining_bytes(match[0])
            if end > len(self._buffer):
                break
            reply = emulator.handle_frame(self, self._buffer[match.start() : end])
            end = match.start() + 1 if reply is None else end
            self.rejected_bytes += match.start() + (reply is None)
            self._buffer = self._buffer[end:]
            replies += reply or b""
            if self.over in ("udp", "sony"):  # one packet per datagram
                self.rejected_bytes += len(self._buffer)
                self._buffer = b""
        replies *= emulator.always_answers or not self.silent
        if replies and self.baud and emulator.is_half_duplex:
            self._transmitting_until_s = (
                self.mechanics.time_s + len(data + replies) * 10 / self.baud
            )
        return replies

    def drive_axes(self, kind: str, pan: float, tilt: float) -> None:
        self.mechanics.send_command(0, kind, pan)
        self.mechanics.send_command(1, kind, tilt)

    def get_reported_deg(self, axis: int) -> float:
        return self.mechanics.motors[axis].shaft_deg * self.report_scale[axis]

    @property
    def gyro_yaw_deg(self) -> float:
        return self.get_reported_deg(0) + self.gyro_drift_deg

    def get_servo_deg(self, axis: int) -> float:
        """Return the shaft angle as the servo measures it, before its gain error."""
        return self.mechanics.motors[axis].shaft_deg / self.mechanics.motor_spec.servo_gain
