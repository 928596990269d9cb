"""Robotis Dynamixel X series, in position mode."""

import struct

from firmware_app.gimbal.protocol import (
    Command,
    Pose,
    Traits,
    compute_crc16,
    require_valid,
    round_and_clamp,
    wrap_angle_deg,
)
from firmware_app.gimbal.servos import BUS_READ, BusServoProtocol

_REBOOT = 0x08
_STATUS = 0x55
_ALERT = 0x80  # in the error byte: a hardware shutdown, which only a reboot clears
_GOAL_ADDRESS = 116
_COUNTS_PER_DEG = 4096 / 360
_MAX_COUNT = 1_048_575  # absolute; with torque off it counts up to 256 turns
_SYNC_BYTES = b"\xff\xff\xfd"
_STUFFED = b"\xff\xff\xfd\xfd"


class Dynamixel(BusServoProtocol):
    """Dynamixel protocol 2.0, with byte stuffing and CRC-16. Counts increase anticlockwise."""

    traits = Traits("position", 57600, step_deg=1 / _COUNTS_PER_DEG)
    header = _SYNC_BYTES + b"\x00"
    span_format = "<HH"
    torque_address = 64
    position_span = 132, 4
    max_pose_deg = 180, 180

    _torque_off_id: int | None = None  # in the current poll
    _torque_off_pose: Pose | None = None
    _torque_sent = False
    _alerting_ids: frozenset[int] = frozenset()
    _rebooted_ids: frozenset[int] = frozenset()  # once each, or a jammed servo would burn

    def encode_packet(self, servo_id: int, instruction: int, data: bytes) -> bytes:
        body = (bytes([instruction]) + data).replace(_SYNC_BYTES, _STUFFED)
        packet = self.header + struct.pack("<BH", servo_id, len(body) + 2) + body
        return packet + struct.pack("<H", compute_crc16(packet, 0x8005))

    def greeting(self) -> list[bytes]:
        """Reboots a servo that has shut down, or else enables torque at the present pose.

        A servo with torque off retains its last goal, and would otherwise jump to it.
        """
        if servo_ids := self._alerting_ids - self._rebooted_ids:
            self._rebooted_ids |= servo_ids
            return [self.encode_packet(servo_id, _REBOOT, b"") for servo_id in servo_ids]
        pose = self._torque_off_pose
        self._torque_off_pose = None
        if pose is None:
            return []
        self._torque_sent = True
        hold = self.move(Command(wrap_angle_deg(pose.pan_deg), wrap_angle_deg(pose.tilt_deg)))
        return [hold + self.encode_torque_on()]

    def get_probes(self) -> list[bytes]:
        return []

    def move(self, command: Command) -> bytes:
        angles_deg = -command.pan, command.tilt
        goals = (round_and_clamp(2048 + deg * _COUNTS_PER_DEG, 0, 4095) for deg in angles_deg)
        return self.encode_sync_write(_GOAL_ADDRESS, [struct.pack("<i", count) for count in goals])

    def reply_bytes(self, packet: bytes) -> int:
        return 11 + packet[10] if packet[7] == BUS_READ else 11 * (packet[7] == _REBOOT)

    def reply_length(self, start: bytes) -> int:
        size = int.from_bytes(start[5:7], "little")
        require_valid(size <= 32)
        return size + 7

    def read(self, reply: bytes) -> Pose | None:
        require_valid(compute_crc16(reply[:-2], 0x8005) == int.from_bytes(reply[-2:], "little"))
        body = reply[7:-2].replace(_STUFFED, _SYNC_BYTES)
        servo_id = reply[4]
        is_status = len(body) in (3, 6) and body[0] == _STATUS
        if not is_status or body[1] & 0x7F or servo_id not in self.options.ids:
            return None
        if body[1] & _ALERT:
            self._alerting_ids |= {servo_id}
        else:
            self._alerting_ids -= {servo_id}
        if len(body) == 3:  # torque, which is off after each power-up
            self._torque_off_id = self._torque_off_id if body[2] else servo_id
            return None
        axis = self.options.ids.index(servo_id)
        count = int.from_bytes(body[2:], "little", signed=True)
        require_valid(abs(count) <= _MAX_COUNT)
        angle_deg = (count - 2048) / _COUNTS_PER_DEG
        if pose := self.record_axis_angle(axis, angle_deg if axis else -angle_deg):
            self._check_torque(pose)
        return pose

    def _check_torque(self, pose: Pose) -> None:
        servo_id = self._torque_off_id
        self._torque_off_id = None
        if servo_id is None:
            self._torque_off_pose = None
            self._torque_sent = False
            self.complaint = None
            return
        self._torque_off_pose = pose
        self.needs_greeting = True
        if servo_id in self._alerting_ids:
            self.complaint = (
                f"Servo {servo_id} has shut itself down: overload, overheating or wrong voltage. "
                "Clear any obstruction, then power-cycle it."
            )
        elif self._torque_sent:
            self.complaint = f"Servo {servo_id} replies, but its torque stays off. Power-cycle it."
