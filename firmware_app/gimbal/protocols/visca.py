"""Sony VISCA, for conference cameras."""

import struct
from typing import Annotated, Literal

from pydantic import Field

from firmware_app.config.section import CaseInsensitive, Section
from firmware_app.gimbal.protocol import Command, Pose, Protocol, Traits, require_valid

_ZOOM_CODES = {1: 0x23, 0: 0x00, -1: 0x33}
_MAX_OPTICAL_ZOOM = 0x4000
_NETWORK_CHANGE = b"\x38\xff"  # from any camera on the chain, as it starts
_FINE_STEPS_PER_DEG = 235.9  # the FR7's and BRC-X1000's, which need five nibbles
_BUFFER_FULL = 0x03
_NOT_EXECUTABLE = 0x41
_SONY_HEADER = struct.Struct(">HHI")
_SONY_PORT = 52381
_COMMAND = 0x0100
_INQUIRY = 0x0110
_REPLY = 0x0111
_CONTROL = 0x0200
_CONTROL_REPLY = 0x0201
_RESET = b"\x01"
_SEQUENCE_ERROR = b"\x0f\x01"
_STALE_SEQUENCE_LAGS = range(1, 50)  # of a reordered reply, behind the latest one


def _decode_nibbles(nibbles: bytes) -> int:
    """Decodes a two's complement integer that is sent as one nibble per byte."""
    return int(nibbles.hex()[1::2], 16) - (16 ** len(nibbles) if nibbles[0] >= 8 else 0)


class Visca(Protocol):
    """VISCA over serial, UDP or TCP, with or without Sony's VISCA-over-IP header."""

    traits = Traits(
        "speed",
        9600,
        15,
        tilt_limits_deg=(-25, 40),
        top_codes=(24, 20),
        curve_power=1.5,
        zooms=True,
    )
    always_asked = True
    reply_wait_s = 0.04  # a camera takes one message per video frame
    turnaround_s = 0.015  # an SRG-120DH drops packets that closely follow its reply

    class Options(Section):
        address: int = Field(default=1, ge=1, le=7)
        steps_per_deg: float = Field(default=13.33, gt=0)  # the EVI-D70's; it differs by model
        framing: Annotated[Literal["bare", "sony"], CaseInsensitive] = "bare"

    _sequence: int | None = None  # None until the sequence reset has been sent
    _latest_sequence = 0

    @property
    def _is_sony(self) -> bool:
        return bool(self.options.framing == "sony")

    @property
    def _address(self) -> int:
        return 1 if self.is_networked else int(self.options.address)

    @property
    def network_ports(self) -> dict[str, int]:
        return {"udp": _SONY_PORT if self._is_sony else 1259, "tcp": 5678}

    def get_reply_port(self, remote_port: int) -> int:
        return _SONY_PORT if self._is_sony else remote_port

    def _encode_packet(self, *body: int) -> bytes:
        return bytes([0x80 + self._address, *body, 0xFF])

    def greeting(self) -> list[bytes]:
        self._sequence = None
        self.repeat_zoom(2)  # enough repeats to continue after IF_Clear
        # Assign addresses, and clear the buffers.
        return [] if self.is_networked else [b"\x88\x30\x01\xff", b"\x88\x01\x00\x01\xff"]

    def move(self, command: Command) -> bytes:
        pan, tilt = self.clamp_speed_codes(command)
        pan_direction = 3 if pan == 0 else 2 if pan > 0 else 1
        tilt_direction = 3 if tilt == 0 else 1 if tilt > 0 else 2
        speeds = max(abs(pan), 1), max(abs(tilt), 1)
        message = self._encode_packet(1, 6, 1, *speeds, pan_direction, tilt_direction)
        if self.should_send_zoom(command.zoom):  # the camera has only two command buffers
            message += self._encode_packet(1, 4, 7, _ZOOM_CODES[command.zoom])
        return message

    def stop(self) -> bytes:
        self.repeat_zoom()
        return self.move(Command(0, 0))

    def queries(self) -> list[bytes]:
        return [self._encode_packet(9, 4, 0x47), self._encode_packet(9, 6, 0x12)]

    def packets(self, message: bytes) -> list[bytes]:
        payloads = [payload + b"\xff" for payload in message.split(b"\xff")[:-1]]
        if not (payloads and self._is_sony):
            return payloads
        packets = []
        if self._sequence is None:
            packets = [_SONY_HEADER.pack(_CONTROL, 1, 0) + _RESET]
            self._sequence = 0
        for payload in payloads:
            kind = _INQUIRY if payload[1] == 9 else _COMMAND
            self._sequence += 1
            packets.append(_SONY_HEADER.pack(kind, len(payload), self._sequence % 2**32) + payload)
        return packets

    def reply_bytes(self, packet: bytes) -> int:
        return 3  # or more, but its line is full-duplex

    def reply_length(self, start: bytes) -> int:
        if self._is_sony:
            if len(start) < _SONY_HEADER.size:
                return _SONY_HEADER.size
            kind, length, _ = _SONY_HEADER.unpack_from(start)
            require_valid(kind in (_REPLY, _CONTROL, _CONTROL_REPLY) and 0 < length <= 16)
            return _SONY_HEADER.size + int(length)
        require_valid(start[0] in range(0x90, 0x100, 0x10))
        return start.find(0xFF, 0, 16) + 1 or (16 if len(start) < 16 else 0)

    def read(self, reply: bytes) -> Pose | None:
        if self._is_sony:
            kind, _, sequence = _SONY_HEADER.unpack_from(reply)
            if (reply := reply[_SONY_HEADER.size :]) == _SEQUENCE_ERROR:
                self._sequence = None
                self.needs_repeat = True
            if kind != _REPLY or self._latest_sequence - sequence in _STALE_SEQUENCE_LAGS:
                return None
            self._latest_sequence = sequence
        if reply[1:] == _NETWORK_CHANGE:
            self.needs_greeting = True
            return None
        require_valid(len(reply) > 2 and reply[0] == (self._address + 8) << 4 and reply[-1] == 0xFF)
        if len(reply) > 4:
            return self._read_position(reply)
        self._read_status(reply)
        return None

    def _read_status(self, reply: bytes) -> None:
        kind = reply[1] >> 4
        error = reply[2] if len(reply) == 4 else None
        require_valid((kind, len(reply)) in ((4, 3), (5, 3), (6, 4)))
        self.needs_repeat |= error == _BUFFER_FULL
        # A nonzero socket number marks the reply to a command, rather than to an inquiry.
        if error == _NOT_EXECUTABLE and reply[1] & 15:
            self.complaint = "The camera refuses to move. Close its menu, or wake it from standby."
        elif kind == 5:
            self.complaint = None

    def _read_position(self, reply: bytes) -> Pose | None:
        nibbles = reply[2:-1]
        require_valid(reply[1] == 0x50 and len(nibbles) in (4, 8, 9, 10) and max(nibbles) < 16)
        if len(nibbles) == 4:
            self.zoom_reading = _decode_nibbles(b"\0" + nibbles) / _MAX_OPTICAL_ZOOM
            return None
        split = 4 if len(nibbles) == 8 else 5
        per_deg = self.options.steps_per_deg
        if split == 5 and per_deg == self.Options().steps_per_deg:
            per_deg = _FINE_STEPS_PER_DEG
        pan, tilt = _decode_nibbles(nibbles[:split]), _decode_nibbles(nibbles[split:])
        return Pose(pan / per_deg, tilt / per_deg)
