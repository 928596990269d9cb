"""Reads a network stream or a video file as a camera: frames, H.264 packets and audio."""

import contextlib
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import av

from firmware_app.camera.backlog import read_ahead
from firmware_app.camera.connection import UnreachableError, open_stream
from firmware_app.camera.decoder import (
    VideoDecoder,
    get_default_audio_stream,
    get_video_stream,
    open_video_file,
    read_packets,
    to_raw_image,
)
from firmware_app.camera.packets import (
    SAMPLE_BYTES,
    SAMPLE_RATE_HZ,
    AudioSamples,
    Packet,
    SourceClock,
)
from firmware_app.camera.raw_image import RawImage
from firmware_app.camera.settings import CameraSettings, redact_source
from firmware_app.errors import FollowcamError, LoginError

SourceItem = RawImage | Packet | AudioSamples | str  # a string says why there is no frame yet
TimedPacket = tuple[Any, float | None]  # with the offset from its timestamps to the monotonic clock
# For these formats FFmpeg synthesizes timestamps.
_FORMATS_WITHOUT_TIMESTAMPS = {"mpjpeg", "mjpeg", "h264", "hevc", "jpeg_pipe"}
_MAX_PLAYBACK_LATENESS_S = 1.0
_NO_KEYFRAME_FAULT = (
    "The camera is connected, but has sent no keyframe yet. "
    "To start sooner, set its keyframe interval to 1 or 2 s."
)


def read_stream_items(
    settings: CameraSettings, with_audio: bool
) -> Generator[SourceItem, None, None]:
    """Read a stream over TCP, or over UDP if an rtsp:// camera sends nothing over TCP."""
    errors = []
    for transport in ("tcp", "udp") if settings.source.startswith("rtsp://") else ("tcp",):
        has_received = False
        try:
            with contextlib.closing(_receive_items(settings, transport, with_audio)) as items:
                for item in items:
                    has_received = True
                    yield item
        except FollowcamError as error:
            if has_received or isinstance(error, LoginError | UnreachableError):
                raise
            errors.append(error)
    raise errors[0]


def _receive_items(
    settings: CameraSettings, transport: str, with_audio: bool
) -> Generator[SourceItem, None, None]:
    name = redact_source(settings.source)
    with open_stream(settings, transport) as container, contextlib.suppress(av.FFmpegError):
        video = get_video_stream(container, name)
        audio = get_default_audio_stream(container) if with_audio else None
        clock = SourceClock()
        has_timestamps = container.format.name not in _FORMATS_WITHOUT_TIMESTAMPS

        def add_clock_offset(packet: Any) -> TimedPacket:
            if packet.dts is None or not has_timestamps:
                return packet, None
            timestamp_s = float(packet.dts * packet.time_base)
            return packet, clock.convert_timestamp(timestamp_s, time.monotonic()) - timestamp_s

        packets = read_ahead(
            map(add_clock_offset, container.demux(video, *[audio] if audio else [])),
            lambda timed: timed[0].stream is video and timed[0].is_keyframe,
        )
        with contextlib.closing(packets):
            yield from _decode_items(packets, video, name)
    raise FollowcamError(f"The camera at {name} stopped sending. Check its cable and power.")


def read_file_items(path: Path, with_audio: bool) -> Generator[SourceItem, None, None]:
    """Play a video file in real time, up to its end or the first demuxing error."""
    with open_video_file(path) as container, contextlib.suppress(av.FFmpegError):
        video = get_video_stream(container, path)
        audio = get_default_audio_stream(container) if with_audio else None

        def read_in_real_time() -> Iterator[tuple[TimedPacket, bool]]:
            start_s = time.monotonic()
            for packet in read_packets(container, video):
                if packet.stream is video:
                    due_s = start_s + float((packet.dts or 0) * video.time_base)
                    lateness_s = time.monotonic() - due_s
                    time.sleep(max(-lateness_s, 0))
                    if lateness_s > _MAX_PLAYBACK_LATENESS_S:  # resume instead of catching up
                        start_s += lateness_s
                if packet.stream is video or packet.stream is audio:
                    yield (packet, start_s), False

        yield from _decode_items(read_in_real_time(), video, path)


def _decode_items(
    packets: Iterable[tuple[TimedPacket, bool]], video: Any, name: object
) -> Iterator[SourceItem]:
    """Decode `packets`. Stale video packets are not decoded, but are yielded for stream copy."""
    codec = video.codec_context
    codec.thread_count = 1  # each additional thread adds a frame of latency
    decoder = VideoDecoder(video, name)
    resampler = av.AudioResampler("s16", "stereo", SAMPLE_RATE_HZ)
    annex_b_filter = codec.name == "h264" and av.BitStreamFilterContext(
        "h264_mp4toannexb" + ",dump_extra" * (codec.extradata or b"").startswith(b"\0"), video
    )
    has_decoded = False
    is_copyable = False
    for (packet, offset_s), is_stale in packets:
        if packet.stream is not video:
            yield from _decode_samples(packet, resampler, offset_s)
            continue
        frames = []
        if not is_stale:
            frames = decoder.decode_packet(packet)
            is_copyable = _is_copyable(frames, codec) and not decoder.is_converting
        if annex_b_filter and is_copyable:
            has_timestamps = offset_s is not None and packet.pts is not None
            time_s = (
                float(packet.pts * video.time_base) + (offset_s or 0)
                if has_timestamps
                else time.monotonic()
            )
            with contextlib.suppress(av.InvalidDataError, ValueError):  # a damaged packet
                for each in annex_b_filter.filter(packet):
                    yield Packet(bytes(each), time_s, "key" if each.is_keyframe else "delta")
        has_decoded |= bool(frames)
        yield from (to_raw_image(frame, _compute_time_s(frame, offset_s)) for frame in frames)
        if not (has_decoded or is_stale) and packet.size:
            yield _NO_KEYFRAME_FAULT


def _decode_samples(packet: Any, resampler: Any, offset_s: float | None) -> Iterator[AudioSamples]:
    with contextlib.suppress(av.InvalidDataError, ValueError):  # a damaged packet
        for frame in (each for decoded in packet.decode() for each in resampler.resample(decoded)):
            if (time_s := _compute_time_s(frame, offset_s)) is not None:
                yield AudioSamples(bytes(frame.planes[0])[: frame.samples * SAMPLE_BYTES], time_s)


def _compute_time_s(frame: Any, offset_s: float | None) -> float | None:
    return None if offset_s is None or frame.time is None else float(frame.time + offset_s)


def _is_copyable(frames: list[Any], codec: Any) -> bool:
    """Whether the stream is 8-bit 4:2:0 without B-frames, which any player shows with no delay."""
    is_yuv420 = len(frames) == 1 and frames[0].format.name in ("yuv420p", "yuvj420p")
    return is_yuv420 and not codec.has_b_frames
