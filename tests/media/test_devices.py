"""A hardware encoder and a v4l2loopback device, on mocks."""

import fcntl
import subprocess
from types import SimpleNamespace

import av
import numpy as np

from firmware_app.media.h264 import (
    HARDWARE_ENCODER,
    SOFTWARE_ENCODER,
    RawFrame,
    VideoEncoder,
    extract_parameter_sets,
)
from firmware_app.media.loopback import LoopbackDevice

GREY = np.full((72, 64), 128, np.uint8)
PRINT_FORMAT_SOURCE = """
#include <stdio.h>
#include <linux/videodev2.h>
int main(void) {
    static struct v4l2_format f = {V4L2_BUF_TYPE_VIDEO_OUTPUT, {.pix = {
        .width = 64, .height = 48, .pixelformat = V4L2_PIX_FMT_YUV420, .field = V4L2_FIELD_NONE,
        .bytesperline = 64, .sizeimage = 64 * 72, .colorspace = V4L2_COLORSPACE_REC709,
        .priv = V4L2_PIX_FMT_PRIV_MAGIC, .ycbcr_enc = V4L2_YCBCR_ENC_709,
        .quantization = V4L2_QUANTIZATION_LIM_RANGE}}};
    printf("%lu ", (unsigned long)VIDIOC_S_FMT);
    fwrite(&f, sizeof f, 1, stdout);
}
"""


def test_loopback_format_is_set_once_before_frames(program, tmp_path, monkeypatch):
    source = PRINT_FORMAT_SOURCE.encode()
    subprocess.run([program("cc"), "-xc", "-", "-o", "format"], input=source, check=True)
    request, _, layout = subprocess.check_output("./format").partition(b" ")
    ioctl_calls = []
    monkeypatch.setattr(
        fcntl, "ioctl", lambda _, *arguments: ioctl_calls.append(arguments) or arguments[1]
    )
    device = LoopbackDevice(str(tmp_path / "video50"))
    device.write(RawFrame(GREY, "bt709", 0))
    assert "modprobe v4l2loopback video_nr=50" in device.fault
    (tmp_path / "video50").touch()
    for _ in range(2):
        device.write(RawFrame(GREY, "bt709", 0))
    device.close()
    assert (ioctl_calls, device.fault) == ([(int(request), layout)], None)
    assert (tmp_path / "video50").read_bytes() == 2 * GREY.tobytes()


def test_x264_is_used_without_a_hardware_encoder():
    (packet,) = VideoEncoder((HARDWARE_ENCODER, SOFTWARE_ENCODER), 30, None).encode(
        RawFrame(GREY, "bt709", 0)
    )
    assert packet.kind == "key"


def test_separate_parameter_sets_are_prepended_to_each_keyframe(monkeypatch):
    (keyframe,) = VideoEncoder((SOFTWARE_ENCODER,), 30, None).encode(RawFrame(GREY, "bt709", 0))
    parameter_sets = extract_parameter_sets(keyframe.data)
    idr_slice = keyframe.data[keyframe.data.index(b"\0\0\1\x65") :]
    separate_packets = [av.Packet(data) for data in (parameter_sets, idr_slice, idr_slice)]
    for packet in separate_packets:
        packet.is_keyframe = True
    hardware_codec = SimpleNamespace(encode=lambda _: separate_packets)
    monkeypatch.setattr(VideoEncoder, "_open_codec", lambda *_: hardware_codec)
    packets = VideoEncoder((HARDWARE_ENCODER,), 30, None).encode(RawFrame(GREY, "bt709", 0))
    assert [packet.data for packet in packets] == [parameter_sets + idr_slice] * 2
