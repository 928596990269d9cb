"""Two hobby servos on the SBC's hardware PWM."""

from firmware_app.gimbal.protocol import Command, Pose, Traits
from firmware_app.gimbal.registers import RegisterKey, RegisterProtocol, encode_write
from firmware_app.gimbal.servos import PwmChannels, ServoOptions, ServoProtocol

_PERIOD_NS = 20_000_000
_PI_5_CHANNELS = 4


class Pwm(RegisterProtocol, ServoProtocol):
    """Two sysfs PWM channels at 50 Hz. A register is a file of the chip."""

    traits = Traits("position", 1_000_000, pan_limits_deg=(-80, 80), step_deg=0.025)
    transport = "pwm"
    default_port = "/sys/class/pwm/pwmchip0"
    reply_wait_s = 0.1  # for udev to set the permissions of a newly exported channel

    class Options(ServoOptions):
        channels: PwmChannels | None = None

    _is_configured = False

    @property
    def _channels(self) -> tuple[int, ...]:
        """The configured channels, or else those of GPIO 18 and 19."""
        default = (2, 3) if self.registers.get("npwm") == [_PI_5_CHANNELS] else (0, 1)
        return self.options.channels or default

    @property
    def polled_registers(self) -> dict[RegisterKey, int]:
        files = ("period", "duty_cycle", "enable")
        return dict.fromkeys(["npwm", *(f"pwm{n}/{f}" for n in self._channels for f in files)], 1)

    def greeting(self) -> list[bytes]:
        periods = {n: self.registers.get(f"pwm{n}/period") for n in self._channels}
        unset = [n for n, period in periods.items() if period not in (None, [_PERIOD_NS])]
        if not unset:
            return []
        exports = [encode_write("export", n) for n in unset if not periods[n]]
        # A duty cycle must not exceed its period, and a stale one would make the servo jump.
        clears = [encode_write(f"pwm{n}/duty_cycle", 0) for n in unset if any(periods[n] or ())]
        set_periods = [encode_write(f"pwm{n}/period", _PERIOD_NS) for n in unset]
        return [b"".join(exports + clears), *set_periods]

    def move(self, command: Command) -> bytes:
        message = b""
        for n, pulse_us in zip(self._channels, self.compute_pulses_us(command), strict=True):
            message += encode_write(f"pwm{n}/duty_cycle", round(1000 * pulse_us))
            if self.registers.get(f"pwm{n}/enable") != [1]:
                message += encode_write(f"pwm{n}/enable", 1)
        return message * self._is_configured

    def decode_pose(self) -> Pose | None:
        _, *values = (sum(self.registers[key]) for key in self.polled_registers)
        was_configured = self._is_configured
        self._is_configured = values[::3] == [_PERIOD_NS] * 2
        self.needs_greeting |= not self._is_configured
        self.needs_repeat |= self._is_configured and not was_configured
        pulses = zip(values[1::3], values[2::3], strict=True)
        return self.decode_pulses([ns / 1000 * on * self._is_configured for ns, on in pulses])
