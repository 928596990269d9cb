"""The device side of each gimbal protocol, independent of the encoders that it tests.

Each `_handle_*` function applies one frame and returns the reply, or None if the frame is corrupt.
"""

import json
import math
import re
import struct
from binascii import crc_hqx
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from firmware_app.gimbal.protocol import compute_crc16, reverse_bits
from firmware_app.simulation.registers import REGISTER_DEVICES

if TYPE_CHECKING:
    from firmware_app.simulation.firmware import FirmwareEmulator

_UART_BYTES = 256  # an ESP32's receive buffer, which fills while it boots
_VIDEO_FRAME_S = 0.02


def _handle_pelco_d(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    _, _, _, action, pan, tilt, checksum = frame
    if sum(frame[1:6]) % 256 != checksum:
        return None
    if action == 0x55 and not device.reports_zoom:
        return b""
    if action in (0x51, 0x53, 0x55):
        zoom = device.mechanics.zoom
        value = {
            0x51: round(100 * device.get_reported_deg(0)) % 36000,
            0x53: round(-100 * device.get_reported_deg(1)) % 36000,
            0x55: round(65535 * ((zoom - 1) / 5 if device.zoom_from_zero else zoom / 6)),
        }[action]
        body = struct.pack(">3BH", 1, 0, action + 8, value)
        return b"\xff" + body + bytes([sum(body) % 256])
    right, left, up, down, zoom_in, zoom_out = (action >> bit & 1 for bit in range(1, 7))
    device.drive_axes(
        "throttle", (right - left) * max(pan, 0.01) / 63, (up - down) * max(tilt, 0.01) / 63
    )
    device.mechanics.zoom_direction = zoom_in - zoom_out
    return bytes([0xFF, 1, 0, checksum])


def _encode_nibbles(value: float, count: int) -> bytes:
    return bytes(round(value) >> 4 * index & 15 for index in reversed(range(count)))


def _handle_visca(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    if frame[0] == 0x88 and device.over:
        return None
    if frame[:2] == b"\x88\x30":
        device.addressed = True
        return b"\x88\x30\x02\xff"
    if frame[0] == 0x88:  # clearing the command buffers cancels any motion
        device.drive_axes("throttle", 0, 0)
        device.mechanics.zoom_direction = 0
        return frame
    if frame[1:4] == b"\x01\x00\x01":
        return b"\x90\x50\xff"
    if not (device.addressed or device.over):
        return b""
    if frame[1:4] == b"\x09\x06\x12":
        counts = (device.get_reported_deg(axis) * device.counts_per_deg for axis in (0, 1))
        return b"\x90\x50" + b"".join(map(_encode_nibbles, counts, device.nibbles)) + b"\xff"
    if frame[1:4] == b"\x09\x04\x47":
        count = 0x4000 * math.log(device.mechanics.zoom, 6)
        return (
            b"\x90"
            + (b"\x50" + _encode_nibbles(count, 4) if device.reports_zoom else b"\x60\x02")
            + b"\xff"
        )
    now_s = device.mechanics.time_s
    if device.is_in_menu or min(device.busy_until_s) > now_s:
        device.rejected_command_count += 1
        return b"\x90\x41\xff\x90\x61\x41\xff" if device.is_in_menu else b"\x90\x60\x03\xff"
    device.busy_until_s = [
        latest_s := max(device.busy_until_s),
        max(latest_s, now_s) + _VIDEO_FRAME_S,
    ]
    if frame[1:4] == b"\x01\x04\x07":
        device.mechanics.zoom_direction = {2: 1, 3: -1}.get(frame[4] >> 4, 0)
    elif frame[1:4] == b"\x01\x06\x01" and len(frame) == 9 and frame[4] and frame[5]:
        right = {1: -1, 2: 1}.get(frame[6], 0)
        up = {1: 1, 2: -1}.get(frame[7], 0)
        device.drive_axes("throttle", right * frame[4] / 24, up * frame[5] / 24)
    else:
        return None
    return b"\x90\x41\xff\x90\x51\xff"


def _handle_sony(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    """Sony's VISCA over IP: sequence numbers must be reset first, and then increase."""
    kind, _, number = struct.unpack_from(">HHI", frame)
    if kind == 0x0200:
        device.sequence = -1
        return struct.pack(">HHIB", 0x0201, 1, number, 1)
    if device.sequence is None or number <= device.sequence:
        return struct.pack(">HHI2B", 0x0200, 2, number, 0x0F, 0x01)
    device.sequence = number
    if (kind == 0x0110) != (frame[9] == 9) or (replies := _handle_visca(device, frame[8:])) is None:
        return None
    packets = re.findall(rb"[^\xff]+\xff", replies)
    return b"".join(struct.pack(">HHI", 0x0111, len(each), number) + each for each in packets)


def _handle_onvif(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    if speeds := json.loads(frame):
        device.drive_axes("throttle", *speeds[:2])
        device.mechanics.zoom_direction = (speeds[2] > 0) - (speeds[2] < 0)
        timeout_s = speeds[3] if len(speeds) > 3 else 1
        device.mechanics.timeout_s = device.mechanics.time_s + timeout_s
    return b"[]\n"


def _handle_simplebgc(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    action = frame[1]
    payload = frame[4:-1]
    if (action + len(payload)) % 256 != frame[3] or sum(payload) % 256 != frame[-1]:
        return None
    reply = bytes([action])
    pitch, yaw, gyro_yaw = (
        round(deg * 16384 / 360)
        for deg in (
            -device.get_reported_deg(1),
            device.get_reported_deg(0),
            device.gyro_yaw_deg,
        )
    )
    if action == 67 and (len(payload) == 13 or device.board_version >= 30):
        pitch, _, yaw = struct.unpack_from("<3h", payload, len(payload) - 8)
        device.accepts_rc_input = payload[-13] == 0
        device.drive_axes("rate", yaw * 0.12207, -pitch * 0.12207)
    elif action == 73:
        reply = struct.pack("<6xh4xh4x", pitch, gyro_yaw)
    elif action == 61:
        reply = struct.pack("<18xh16xh2xi10x", pitch, gyro_yaw, yaw)
    elif action == 86:
        reply = struct.pack("<BHBH12x", device.board_version, 2700, 0, 4 * device.has_encoders)
    return bytes([62, action, len(reply), action + len(reply), *reply, sum(reply) % 256])


def _handle_storm32(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    def append_crc(body: bytes) -> bytes:
        return body + struct.pack("<H", reverse_bits(compute_crc16(body, 0x1021, 0xFFFF, True), 16))

    if append_crc(frame[1:-2]) != frame[1:]:
        return None
    if frame[2:5] == b"\x06\x00\x10":
        fields = struct.pack(
            "<HI3f", 0x1000, 0, -device.get_servo_deg(1), 0, -device.get_servo_deg(0)
        )
        return b"\xfb" + append_crc(
            b"\x12\x06" + fields if device.has_encoders else b"\x02\x06\0\0"
        )
    if frame[2] == 0x06:
        pitch, yaw = (round(-100 * device.get_servo_deg(axis)) for axis in (1, 0))
        yaw -= round(100 * device.gyro_drift_deg)
        return b"\xfb" + append_crc(struct.pack("<BBH3h", 8, 6, 0x20, pitch, 0, yaw))
    pitch_deg, _, yaw_deg = struct.unpack_from("<3f", frame, 3)
    device.drive_axes("goal", -yaw_deg, -pitch_deg)
    return b"\xfb" + append_crc(b"\x01\x96\x00")


def _handle_siyi(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    if crc_hqx(frame[:-2], 0) != int.from_bytes(frame[-2:], "little"):
        return None
    reply = b"\x01"
    if frame[7] == 0x07:
        device.drive_axes("rate", *(0.9 * code for code in struct.unpack_from("bb", frame, 8)))
    elif frame[7] == 0x05:
        (device.mechanics.zoom_direction,) = struct.unpack_from("b", frame, 8)
        device.overrides += 1
    elif frame[7] == 0x0A:
        reply = bytes([0, 0, 0, 0, 1, device.mounting, 0])
    elif frame[7] == 0x18:
        if not device.reports_zoom:
            return b""
        reply = bytes(divmod(round(10 * device.mechanics.zoom), 10))
    elif frame[7] == 0x0D:
        yaw = -device.get_reported_deg(0)
        pitch = device.get_reported_deg(1)
        if device.mounting == 2:
            yaw = -yaw
            pitch = math.copysign(180, pitch) - pitch
        reply = struct.pack("<2h8x", round(10 * yaw), round(10 * pitch))
    body = b"\x55\x66\x02" + struct.pack("<HHB", len(reply), 0, frame[7]) + reply
    return body + struct.pack("<H", crc_hqx(body, 0))


def _handle_mavlink(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    from pymavlink.dialects.v20 import common

    codec: Any = common.MAVLink(None, 1, 154)
    try:
        message = codec.decode(bytearray(frame))
    except common.MAVError:
        return None
    kind = message.get_type()
    sender = message.get_srcSystem(), message.get_srcComponent()
    if kind == "COMMAND_LONG":
        if (message.command, message.param1) == (1001, -3):
            device.primary_control = (
                (0, 0) if device.primary_control == sender else device.primary_control
            )
        elif message.command == 1001:
            device.primary_control = round(message.param1), round(message.param2)
        device.streaming |= (message.command, message.param1) == (511, 285)
        return bytes(codec.command_ack_encode(message.command, 0, 0, 0, *sender).pack(codec))
    # Like PX4, accept one message type, from the primary controller. Like ArduPilot, treat
    # every type as an override.
    device.overrides += kind.startswith("GIMBAL_MANAGER_SET")
    is_managed = kind == "GIMBAL_MANAGER_SET_ATTITUDE" and sender == device.primary_control
    if is_managed or kind == "GIMBAL_DEVICE_SET_ATTITUDE":
        device.drive_axes(
            "rate", *map(math.degrees, (message.angular_velocity_z, message.angular_velocity_y))
        )
    elif kind == "HEARTBEAT":
        half_angles = [
            math.radians(deg) / 2 for deg in (device.gyro_yaw_deg, device.get_reported_deg(1))
        ]
        cy, cp = map(math.cos, half_angles)
        sy, sp = map(math.sin, half_angles)
        quaternion = [cy * cp, -sy * sp, cy * sp, sy * cp]
        status = codec.gimbal_manager_status_encode(0, 44, 1, *device.primary_control, 0, 0)
        flags = 76 if device.gyro_drift_deg else 44
        heading = math.radians(device.gyro_drift_deg)
        fields = 0, 0, 0, flags, quaternion, 0, 0, 0, 0, heading
        attitude = codec.gimbal_device_attitude_status_encode(*fields)
        return bytes(status.pack(codec) + attitude.pack(codec) * device.streaming)
    return b""


def _handle_maestro(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    axis = frame[1]
    if frame[0] == 0x90:  # the commanded pulse width, not the servo's position
        angle_deg = device.goals_deg.get(axis, device.get_servo_deg(axis))
        return struct.pack("<H", round(6000 + 42 * angle_deg) if device.pulsing else 0)
    device.pulsing = True
    device.goals_deg[axis] = (frame[2] + 128 * frame[3] - 6000) / 42
    device.mechanics.send_command(axis, "goal", device.goals_deg[axis])
    return b""


def _apply_sync_write(
    device: "FirmwareEmulator", data: bytes, width: int, is_torque: bool, signs: tuple[int, int]
) -> None:
    """Apply a bus servo SYNC WRITE: for each servo, an ID and a value of `width` bytes."""
    for offset in range(0, len(data), width + 1):
        axis = data[offset] - 1
        value = int.from_bytes(data[offset + 1 : offset + 1 + width], "little")
        if device.errors.get(axis, 0) & 0x80:  # the servo has shut down
            continue
        if is_torque and value:
            device.enabled.add(axis)
        else:
            device.goals_deg[axis] = signs[axis] * (value - 2048) * 360 / 4096
        if axis in device.enabled and axis in device.goals_deg:
            device.mechanics.send_command(axis, "goal", device.goals_deg[axis])


def _handle_feetech(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    if sum(frame[2:]) % 256 != 255:
        return None
    if frame[4] == 0x83:
        _apply_sync_write(device, frame[7:-1], frame[6], frame[5] == 40, (1, 1))
        return frame  # the echo of a half-duplex adapter
    axis = frame[2] - 1
    value = (
        axis in device.enabled if frame[5] == 40 else 2048 + device.get_servo_deg(axis) * 4096 / 360
    )
    body = bytes([frame[2], frame[6] + 2, device.errors.get(axis, 0)]) + round(value).to_bytes(
        frame[6], "little"
    )
    return frame + b"\xff\xff" + body + bytes([255 - sum(body) % 256])


def _handle_dynamixel(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    if compute_crc16(frame[:-2], 0x8005) != int.from_bytes(frame[-2:], "little"):
        return None
    if frame[7] == 0x83:
        _apply_sync_write(device, frame[12:-2], frame[10], frame[8] == 64, (-1, 1))
        return b""
    if frame[7] == 0x08:
        device.errors.pop(frame[4] - 1, None)
        return b""
    axis = frame[4] - 1
    size = frame[10]
    count = round(2048 + (-1, 1)[axis] * device.get_servo_deg(axis) * 4096 / 360)
    value = int(axis in device.enabled) if frame[8] == 64 else count
    status = struct.pack("<HBB", size + 4, 0x55, device.errors.get(axis, 0))
    packet = frame[:5] + status + value.to_bytes(size, "little")
    return packet + struct.pack("<H", compute_crc16(packet, 0x8005))


def _poll_waveshare_servos(device: "FirmwareEmulator") -> bytes:
    """Between messages the firmware reads its servos, if their module is selected."""
    if device.enabled and not device.servos_powered:
        return b'{"T":1005,"id":2,"status":0}\r\n{"T":1005,"id":1,"status":0}\r\n'
    if device.enabled:
        device.read_deg = device.get_servo_deg(0), device.get_servo_deg(1)
    return b""


def _handle_waveshare(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    try:
        fields = json.loads(frame)
    except ValueError:
        return None
    if fields == {"T": 4, "cmd": 2}:
        device.enabled = {0, 1}
    elif fields.get("T") == 133 and device.servos_powered:
        device.drive_axes("goal", int(fields["X"]), int(fields["Y"]))
    elif fields.get("T") == 130:
        angles = {"pan": device.read_deg[0], "tilt": device.read_deg[1]} if device.enabled else {}
        return b"bus ok\r\n" + json.dumps({"T": 1001, "v": 12.1, **angles}).encode() + b"\r\n"
    return b""


def _handle_firmata(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    if frame[0] == 0xF9:
        return b"\xf9\x02\x05"
    if frame[0] == 0xF0:
        device.enabled.add(frame[2] - 2)
    elif (axis := frame[0] - 0xE2) in device.enabled:
        value = frame[1] + 128 * frame[2]  # the Servo library reads small values as degrees
        device.mechanics.send_command(
            axis, "goal", value - 90 if value < 544 else (value - 1500) / 10.5
        )
    return b""


class _Emulator(NamedTuple):
    """A protocol's frame handler, framing rules and boot behaviour."""

    handle_frame: Callable[["FirmwareEmulator", bytes], bytes | None]  # None: the frame is corrupt
    start_pattern: bytes  # a regular expression for the start of a frame
    count_remaining_bytes: Callable[[bytes], int] = lambda start: 0  # after that match
    always_answers: bool = False
    boot_s: float = 0.0  # arbitrary, except for the Waveshare's
    queued_bytes: int = 0  # the capacity of its receive buffer while it boots
    banner: bytes = b""  # sent unsolicited after booting
    run_idle_task: Callable[["FirmwareEmulator"], bytes] = lambda device: b""
    is_half_duplex: bool = False


def _handle_register_access(device: "FirmwareEmulator", frame: bytes) -> bytes | None:
    assert device.chip
    return device.chip.handle_request(frame)


SONY_EMULATOR = _Emulator(
    _handle_sony, rb"[\x01\x02][\x00\x10]\x00[\x01-\x10]", lambda start: start[3] + 4, boot_s=3
)
EMULATORS = {
    **dict.fromkeys(
        REGISTER_DEVICES, _Emulator(_handle_register_access, rb'\["[^\n]*\n', always_answers=True)
    ),
    "onvif": _Emulator(_handle_onvif, rb"\[[^\n]*\n", always_answers=True),
    "pelco-d": _Emulator(_handle_pelco_d, rb"\xff\x01.{5}", is_half_duplex=True),
    "visca": _Emulator(
        _handle_visca, rb"[\x81\x88][\x00-\x7f]{2,14}\xff", boot_s=3, banner=b"\x90\x38\xff"
    ),
    "simplebgc": _Emulator(_handle_simplebgc, rb">[CIV=][\x00-\x0f]", lambda start: start[2] + 2),
    "storm32": _Emulator(_handle_storm32, rb"\xfa[\x02\x0e]", lambda start: start[1] + 3),
    "mavlink": _Emulator(
        _handle_mavlink, rb"\xfd[\x01-\x30]", lambda start: start[1] + 10, boot_s=2
    ),
    "siyi": _Emulator(
        _handle_siyi, rb"\x55\x66\x01[\x00-\x04]", lambda start: start[3] + 6, boot_s=2
    ),
    "maestro": _Emulator(_handle_maestro, rb"\x84[\x00\x01][\x00-\x7f]{2}|\x90[\x00\x01]"),
    "feetech": _Emulator(
        _handle_feetech,
        rb"\xff\xff[\x01\x02\xfe][\x04-\x0f]",
        lambda start: start[3],
        always_answers=True,
    ),
    "dynamixel": _Emulator(
        _handle_dynamixel,
        rb"\xff\xff\xfd\x00..\x00",
        lambda start: start[5],
        always_answers=True,
        is_half_duplex=True,
    ),
    "waveshare": _Emulator(
        _handle_waveshare,
        rb"\{[^\n{]*\n",
        always_answers=True,
        boot_s=5,
        queued_bytes=_UART_BYTES,
        banner=b"UGV started.\r\n",
        run_idle_task=_poll_waveshare_servos,
    ),
    "firmata": _Emulator(
        _handle_firmata,
        rb"\xf9|\xf0\x70[\x00-\x7f]{5}\xf7|[\xe0-\xef][\x00-\x7f]{2}",
        boot_s=3,
        banner=b"\xf9\x02\x05",
    ),
}
