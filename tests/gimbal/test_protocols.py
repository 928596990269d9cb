"""Encoders against published test vectors, and decoders against corrupted replies."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firmware_app.gimbal.protocol import Command, compute_crc16, reverse_bits
from firmware_app.gimbal.registry import BUILT_IN_PROTOCOLS, load_protocol_class
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.firmware import FirmwareEmulator
from firmware_app.simulation.mechanics import Mechanics, MotorSpec
from firmware_app.simulation.registers import REGISTER_DEVICES

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
REPORTING = [name for name in BUILT_IN_PROTOCOLS if load_protocol_class(name).traits.reports]
BGC_MOVE = "43 0F 52 00 01 01 00 00 00 00 86 FF 00 00 70 01 00 00"


def build_protocol(name, **options):
    return GimbalSettings(
        protocol=name, port="http://x" if name == "onvif" else "x", options=options
    ).build_protocol()


@pytest.mark.parametrize(
    ("name", "options", "command", "vector"),
    [
        ("pelco-d", {}, (0, 0), "FF 01 00 00 00 00 01"),
        ("pelco-d", {}, (32, 0), "FF 01 00 02 20 00 23"),
        ("pelco-d", {"address": 2}, (-32, 0), "FF 02 00 04 20 00 26"),
        ("pelco-d", {}, (0, 500), "FF 01 00 08 00 3F 48"),
        ("visca", {}, (-5, 3), "81 01 06 01 05 03 01 01 FF"),
        ("visca", {}, (0, 0, 1), "81 01 04 07 23 FF"),
        ("simplebgc", {}, (368, 122), f"3E {BGC_MOVE} F8"),
        ("simplebgc", {"version": 2}, (368, 122), f"24 {BGC_MOVE} DC C5"),
        ("storm32", {}, (45, -10), "FA 0E 11 00 00 20 41 00 00 00 00 00 00 34 C2 00 00 17 E4"),
        ("siyi", {}, (100, 100), "55 66 01 02 00 00 00 07 64 64 3D CF"),
        ("siyi", {}, (-50, 20), "55 66 01 02 00 00 00 07 CE 14 1F 43"),
        ("siyi", {}, (0, 0), "55 66 01 02 00 00 00 07 00 00 F1 24"),
        ("maestro", {"channels": [2, 3]}, (0, 0), "84 02 70 2E"),
        ("maestro", {"device": 12}, (0, 0), "AA 0C 04 00 70 2E"),
        (
            "dynamixel",
            {},
            (0, -90),
            "FF FF FD 00 FE 11 00 83 74 00 04 00 01 00 08 00 00 02 00 04 00 00 98 4C",
        ),
        ("waveshare", {}, (45, 45), b'{"T":133,"X":45,"Y":45,"SPD":0,"ACC":0}\n'.hex()),
    ],
)
def test_move_matches_vector(name, options, command, vector):
    assert bytes.fromhex(vector) in build_protocol(name, **options).move(Command(*command))


@pytest.mark.parametrize(
    ("name", "options", "vector"),
    [
        ("pelco-d", {}, "FF 01 00 51 00 00 52 FF 01 00 53 00 00 54"),
        ("visca", {}, "81 09 04 47 FF 81 09 06 12 FF"),
        ("simplebgc", {"version": 2}, "24 49 00 49 04 08"),
        ("storm32", {}, "FA 02 06 20 00 BD CF"),
        ("siyi", {}, "55 66 01 00 00 00 00 0D E8 05"),
        ("mavlink", {}, "FD 09 00 00 00 01 BF 00 00 00 00 00 00 00 12 08 00 04 03 AE C6"),
        ("maestro", {"device": 12}, "AA 0C 10 01"),
        ("feetech", {}, "FF FF 01 04 02 38 02 BE"),
        ("dynamixel", {}, "FF FF FD 00 01 07 00 02 84 00 04 00 1D 15"),
    ],
)
def test_queries_match_vector(name, options, vector):
    assert bytes.fromhex(vector) in b"".join(build_protocol(name, **options).queries())


@pytest.mark.parametrize(
    ("via", "vector"),
    [
        (
            "autopilot",
            "FD 22 00 00 00 01 BF 1A 01 00 0C 00 00 00"
            + " 00 00 C0 7F" * 4
            + " 00 00 00 00 00 00 80 3E 00 00 00 BF 01 01",
        ),
        (
            "gimbal",
            "FD 20 00 00 00 01 BF 1C 01 00"
            + " 00 00 C0 7F" * 4
            + " 00 00 00 00 00 00 80 3E 00 00 00 BF 2C 00 01 9A E5 46",
        ),
    ],
)
def test_mavlink_rates_match_vector(via, vector, monkeypatch):
    monkeypatch.setattr("firmware_app.gimbal.protocols.mavlink._CODE_RAD_S", 0.25)
    protocol = build_protocol("mavlink", via=via)
    firmware = FirmwareEmulator("mavlink", Mechanics(MotorSpec()))
    firmware.primary_control = 1, 191
    protocol.parse_replies(firmware.handle_bytes(build_protocol("mavlink").queries()[0]))
    assert protocol.move(Command(-2, 1)).startswith(bytes.fromhex(vector))


def test_crc_check_values_and_byte_stuffing():
    assert compute_crc16(b"123456789", 0x8005) == 0xFEE8
    assert compute_crc16(b"123456789", 0x8005, lsb_first=True) == 0xBCDD
    assert reverse_bits(compute_crc16(b"123456789", 0x1021, 0xFFFF, lsb_first=True), 16) == 0x6F91
    stuffed = build_protocol("dynamixel").encode_packet(1, 3, struct.pack("<HI", 116, 0x00FDFFFF))
    assert stuffed == bytes.fromhex("FF FF FD 00 01 0A 00 03 74 00 FF FF FD FD 00 21 E7")


def test_published_replies_are_decoded():
    visca = build_protocol("visca").parse_replies(
        bytes.fromhex("90 41 FF 90 50 0F 07 02 05 00 04 0B 00 FF 90 51 FF")
    )
    assert visca == [pytest.approx((-170, 90), abs=0.1)]
    dynamixel = build_protocol("dynamixel", ids=[2, 1])
    dynamixel.record_axis_angle(0, 0.0)
    (pose,) = dynamixel.parse_replies(bytes.fromhex("FF FF FD 00 01 08 00 55 00 A6 00 00 00 8C C0"))
    assert pose.tilt_deg == pytest.approx((166 - 2048) * 360 / 4096)


@pytest.mark.parametrize(
    ("options", "nibbles", "pose"),
    [
        ({}, "09CA7 0B3B0", (170, 195)),  # the ends of an FR7's travel
        ({}, "F6359 F6C9", (-170, -10)),  # a BRC-X1000
        ({"steps_per_deg": 512}, "15400 FEC00", (170, -10)),  # an SRG-360SHE
    ],
)
def test_visca_five_nibble_replies_are_decoded(options, nibbles, pose):
    reply = b"\x90\x50" + bytes(int(digit, 16) for digit in nibbles.replace(" ", "")) + b"\xff"
    assert build_protocol("visca", **options).parse_replies(reply) == [pytest.approx(pose, abs=0.1)]


@pytest.mark.parametrize("angles", [(-179.956, 179.956), (-179.96, 3), (3, 179.9560394)])
def test_unread_waveshare_servo_gives_no_pose(angles):
    assert (
        build_protocol("waveshare").parse_replies(b'{"T":1001,"pan":%f,"tilt":%f}\n' % angles) == []
    )


def build_reply(name, pose):
    firmware = FirmwareEmulator(name, Mechanics(MotorSpec(servo_gain=1)))
    protocol = build_protocol(name)
    for motor, angle_deg in zip(firmware.mechanics.motors, pose, strict=True):
        motor.shaft_deg = angle_deg
    if name in REGISTER_DEVICES:  # they report only the commanded position
        for _ in range(3):
            protocol.parse_replies(
                firmware.handle_bytes(b"".join(protocol.greeting() + protocol.queries()))
            )
        firmware.handle_bytes(protocol.move(Command(*pose)))
    firmware.handle_bytes(b"".join(protocol.greeting()) * (name not in REGISTER_DEVICES))
    return firmware.handle_bytes(
        b"".join((build_protocol(name) if name == "storm32" else protocol).queries())
    )


poses = st.tuples(st.floats(-45, 45), st.floats(-25, 25))


@pytest.mark.parametrize("name", REPORTING)
@seeded
@given(st.lists(poses, min_size=1, max_size=3), st.integers(1, 40))
def test_replies_are_decoded_at_any_chunk_size(name, sent, chunk_size):
    stream = b"".join(build_reply(name, pose) for pose in sent)
    decoder = build_protocol(name)
    decoded = [
        pose
        for offset in range(0, len(stream), chunk_size)
        for pose in decoder.parse_replies(stream[offset : offset + chunk_size])
    ]
    assert decoded == [pytest.approx(pose, abs=0.25 if name == "pca9685" else 0.1) for pose in sent]


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in REPORTING
        if name not in ("maestro", "visca", "waveshare", *REGISTER_DEVICES)
    ],
)
@seeded
@given(poses, st.integers(0, 500), st.integers(1, 255))
def test_checksum_rejects_corrupt_pose(name, pose, index, xor_mask):
    reply = bytearray(build_reply(name, pose))
    reply[index % len(reply)] ^= xor_mask
    assert all(
        decoded == pytest.approx(pose, abs=0.1)
        for decoded in build_protocol(name).parse_replies(bytes(reply))
    )


@pytest.mark.parametrize("name", BUILT_IN_PROTOCOLS)
@seeded
@given(st.binary(max_size=600), st.integers(0, 30))
def test_decoder_recovers_from_noise_with_bounded_buffer(name, noise, truncated_length):
    decoder = build_protocol(name)
    reply = build_reply(name, (10, -5))
    decoder.parse_replies(noise + reply[:truncated_length] + noise[::-1])
    assert len(decoder._buffer) <= 300
    decoder.queries()
    if name in REPORTING:
        assert decoder.parse_replies(reply * 80)[-1] == pytest.approx((10, -5), abs=0.25)
