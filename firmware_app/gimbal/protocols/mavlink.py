"""MAVLink gimbal protocol v2, through an autopilot or connected directly to the gimbal."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from firmware_app.config.section import CaseInsensitive, Section
from firmware_app.errors import FollowcamError
from firmware_app.gimbal.protocol import Command, Pose, Protocol, Traits, require_valid

_LOCAL_COMPONENT = 191
_AUTOPILOT = 1
_GIMBAL = 154
_CONFIGURE = 1001  # MAV_CMD_DO_GIMBAL_MANAGER_CONFIGURE
_SET_INTERVAL = 511
_ACK = 77
_MANAGER_STATUS = 281
_ATTITUDE_STATUS = 285
_LEVEL = 4 | 8  # flags
_YAW_LOCK = 16  # flags
_YAW_VEHICLE_FRAME = 32  # flags
_YAW_EARTH_FRAME = 64  # flags
_UNCHANGED = -1
_RELEASE = -3
_TOP_CODE = 1200
_CODE_RAD_S = math.radians(0.1)


class Mavlink(Protocol):
    """Sends pitch and yaw rates with pymavlink, and decodes the streamed attitude quaternion."""

    traits = Traits("speed", 115200, command_hz=30, top_codes=(_TOP_CODE,) * 2)
    header = b"\xfd"
    always_asked = True

    class Options(Section):
        via: Annotated[Literal["autopilot", "gimbal"], CaseInsensitive] = "autopilot"
        system: int = Field(default=1, ge=1, le=255)
        component: int | None = Field(default=None, ge=1, le=255)

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        try:
            from pymavlink.dialects.v20 import common
        except ImportError:
            raise FollowcamError("MAVLink needs followcam's `mavlink` extra. Install it.") from None
        self._dialect = common
        self._codec = common.MAVLink(None, self.options.system, _LOCAL_COMPONENT)
        self._is_direct = self.options.via == "gimbal"
        component = self.options.component or (_GIMBAL if self._is_direct else _AUTOPILOT)
        self._target = self.options.system, component
        self._local_id = self.options.system, _LOCAL_COMPONENT
        self._in_control = False
        self._claimed = False  # a claim is made at most once per poll
        self._needs_control = False

    def _pack_message(self, message: Any) -> bytes:
        packet = bytes(message.pack(self._codec))
        self._codec.seq = (self._codec.seq + 1) % 256
        return packet

    def _encode_command(self, command_id: int, *values: float) -> bytes:
        padded = (*values, *[0] * (7 - len(values)))
        message = self._codec.command_long_encode(*self._target, command_id, 0, *padded)
        return self._pack_message(message)

    def greeting(self) -> list[bytes]:
        self._in_control = False
        self._claimed = False
        stream = self._encode_command(_SET_INTERVAL, _ATTITUDE_STATUS, 100_000)
        if self._is_direct:
            return [stream]
        return [stream, self._encode_command(_SET_INTERVAL, _MANAGER_STATUS, 500_000)]

    def move(self, command: Command) -> bytes:
        yaw, pitch = (code * _CODE_RAD_S for code in self.clamp_speed_codes(command))
        claim = b""
        if self._is_direct:
            message = self._codec.gimbal_device_set_attitude_encode(
                *self._target, _LEVEL | _YAW_VEHICLE_FRAME, [math.nan] * 4, 0, pitch, yaw
            )
        else:
            self._needs_control |= bool(yaw or pitch)
            # Claim only to move, so that a ground station retains control during a pause.
            if (yaw or pitch) and not (self._in_control or self._claimed):
                claim = self._encode_command(_CONFIGURE, *self._local_id, _UNCHANGED, _UNCHANGED)
                self._claimed = True
            message = self._codec.gimbal_manager_set_attitude_encode(
                *self._target, _LEVEL, 0, [math.nan] * 4, 0, pitch, yaw
            )
        return claim + self._pack_message(message)

    def encode_idle(self) -> bytes:
        """Sends no rate via an autopilot: even 0 would override RC input or a mission target."""
        return self.stop() if self._is_direct else self.release() if self._in_control else b""

    def release(self) -> bytes:
        if self._is_direct:
            return b""
        self._in_control = False
        self._needs_control = False
        return self._encode_command(_CONFIGURE, _RELEASE, _RELEASE, _UNCHANGED, _UNCHANGED)

    def queries(self) -> list[bytes]:
        """Sends a heartbeat, which keeps the attitude stream running."""
        self._claimed = False
        return [self._pack_message(self._codec.heartbeat_encode(18, 8, 0, 0, 4))]

    def reply_length(self, start: bytes) -> int:
        if len(start) < 10:
            return 10
        require_valid(start[2] <= 1 and start[5] == self.options.system and start[9] == 0)
        return start[1] + 12 + 13 * start[2]  # a signed packet is 13 bytes longer

    def read(self, reply: bytes) -> Pose | None:
        message_id = int.from_bytes(reply[7:10], "little")
        if message_id not in (_ACK, _MANAGER_STATUS, _ATTITUDE_STATUS):
            return None
        try:
            message = self._codec.decode(bytearray(reply))
        except self._dialect.MAVError as error:
            raise ValueError(error) from None
        if message_id == _MANAGER_STATUS:
            primary_id = message.primary_control_sysid, message.primary_control_compid
            is_primary = primary_id == self._local_id
            self.needs_greeting |= self._in_control and not is_primary
            self._in_control = is_primary
            return None
        if message_id == _ACK:
            if message.command == _CONFIGURE:  # another component's claim ends our control
                is_local = message.target_component in (0, _LOCAL_COMPONENT)
                is_accepted = message.result == self._dialect.MAV_RESULT_ACCEPTED
                self._in_control = is_local and self._needs_control and is_accepted
            return None
        if not 0.9 < math.hypot(*message.q) < 1.1:  # only a unit quaternion is an attitude
            return None
        w, x, y, z = message.q
        yaw = math.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
        frames = message.flags & (_YAW_VEHICLE_FRAME | _YAW_EARTH_FRAME)
        is_earth_frame = frames == _YAW_EARTH_FRAME if frames else message.flags & _YAW_LOCK
        if is_earth_frame and math.isfinite(message.delta_yaw):
            yaw = math.remainder(yaw - message.delta_yaw, math.tau)
        pitch = math.asin(min(max(2 * (w * y - z * x), -1), 1))
        return Pose(math.degrees(yaw), math.degrees(pitch))
