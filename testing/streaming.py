"""A real MediaMTX on loopback, timestamped video and audio sources, and a measuring client."""

import contextlib
import math
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import yaml

from firmware_app.geometry import Image
from testing.daemon_harness import ImageSource, find_free_port, wait_until

_TIMESTAMP_BITS = 20
_SAMPLE_RATE_HZ = 48_000
_WRAP_S = (1 << _TIMESTAMP_BITS) / 1000


class MediaMtx:
    def __init__(self, program: str, directory: Path) -> None:
        self._program = program
        self._config = directory / "mediamtx.yml"
        self.ports = {kind: find_free_port() for kind in ("rtsp", "rtmp", "srt")}
        addresses = {f"{kind}Address": f"127.0.0.1:{port}" for kind, port in self.ports.items()}
        options = {"hls": False, "webrtc": False, "rtspTransports": ["tcp"], "logLevel": "error"}
        self._config.write_text(
            yaml.safe_dump(addresses | options | {"paths": {"all_others": None}})
        )
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen([self._program, self._config], stdout=subprocess.DEVNULL)

        def is_listening() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.ports["rtmp"])) == 0

        wait_until(is_listening)

    def build_url(self, path: str, scheme: str = "rtsp") -> str:
        origin = f"{scheme}://127.0.0.1:{self.ports[scheme]}"
        return f"{origin}?streamid=publish:{path}" if scheme == "srt" else f"{origin}/{path}"

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def draw_timestamp(image: Image, time_s: float) -> Image:
    """Return a copy of `image` with `time_s`, in milliseconds, as a bar code along the top."""
    image, height, width = image.copy(), *image.shape[:2]
    bits = round(time_s * 1000) >> (np.arange(width) * _TIMESTAMP_BITS // width) & 1
    image[: height // 12] = (255 * bits)[:, None]
    return image


def read_timestamp(grey: Image, now_s: float) -> float:
    """Decode the bar code, unwrapped to the time nearest to `now_s`."""
    height, width = grey.shape
    cells = grey[
        height // 24, ((np.arange(_TIMESTAMP_BITS) + 0.5) * width / _TIMESTAMP_BITS).astype(int)
    ]
    timestamp_s: float = sum(int(cell > 128) << bit for bit, cell in enumerate(cells)) / 1000
    return timestamp_s + _WRAP_S * round((now_s - timestamp_s) / _WRAP_S)


def iter_ticks(period_s: float) -> Iterator[float]:
    """Sleep until each multiple of `period_s` from now, and yield its monotonic time."""
    due_s = time.monotonic()
    while True:
        time.sleep(max((due_s := due_s + period_s) - time.monotonic(), 0))
        yield due_s


def create_timestamped_source(background: Image) -> ImageSource:
    return lambda: (draw_timestamp(background, time_s) for time_s in iter_ticks(1 / 30))


def generate_beeps(start_s: float, count: int, period_s: float = 1 / _SAMPLE_RATE_HZ) -> Any:
    """Return interleaved stereo samples, with a 0.1 s beep at the start of each second."""
    times_s = start_s + period_s * np.arange(count)
    wave = 20000 * np.sin(2 * math.pi * 1000 * times_s) * (times_s % 1 < 0.1)
    return np.repeat(wave.astype(np.int16), 2)


class _BackgroundSource:
    def _start_thread(self, target: Callable[[], None]) -> None:
        self.closing = threading.Event()
        self._thread = threading.Thread(target=target, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.closing.set()
        self._thread.join(5)


class SimulatedMicrophone(_BackgroundSource):
    """The ALSA device `mic`, for a process with `environment`. Its clock is 300 ppm slow."""

    def __init__(self, directory: Path) -> None:
        os.mkfifo(pipe := directory / "microphone")
        device = f'type file slave.pcm {{type null}} file "/dev/null" infile "{pipe}" format raw'
        (directory / "alsa.conf").write_text(f"pcm.mic {{{device}}}")
        self.environment = ["env", f"ALSA_CONFIG_PATH={directory / 'alsa.conf'}"]
        self._pipe = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        self._start_thread(self._run)

    def _run(self) -> None:
        period_s = 1.0003 / _SAMPLE_RATE_HZ
        for end_s in iter_ticks(1024 * period_s):
            if self.closing.is_set():
                break
            with contextlib.suppress(BlockingIOError):  # the FIFO has no reader
                os.write(self._pipe, generate_beeps(end_s - 1024 * period_s, 1024, period_s))
        os.close(self._pipe)


class NetworkCamera(_BackgroundSource):
    """Sends H.264 and AAC to a server."""

    def __init__(self, url: str, background: Image, keyframe_interval_s: int = 1) -> None:
        self._file: Any = av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"})
        options = {"preset": "superfast", "tune": "zerolatency", "g": str(30 * keyframe_interval_s)}
        height, width = background.shape[:2]
        self._video = self._file.add_stream("libx264", 30, options, width=width, height=height)
        self._audio = self._file.add_stream("aac", _SAMPLE_RATE_HZ, layout="stereo")
        self._background = background
        self._start_thread(self._run)
        capture_when_available(url, 0)  # so that the next client gets synchronized tracks

    def _run(self) -> None:
        with contextlib.suppress(av.FFmpegError), self._file as file:
            for index, time_s in enumerate(iter_ticks(1 / 30)):
                if self.closing.is_set():
                    break
                frame = av.VideoFrame.from_ndarray(
                    draw_timestamp(self._background, time_s), "bgr24"
                )
                audio = av.AudioFrame.from_ndarray(
                    generate_beeps(time_s, 1600)[None], "s16", "stereo"
                )
                frame.pts = index
                audio.pts = 1600 * index
                audio.sample_rate = _SAMPLE_RATE_HZ
                audio.time_base = Fraction(1, _SAMPLE_RATE_HZ)
                file.mux(self._video.encode(frame) + self._audio.encode(audio))


class StreamCapture:
    """Decodes a URL or file for `seconds`, and records its timestamps, latencies and beeps."""

    def __init__(self, location: str | Path, seconds: float = math.inf) -> None:
        self.latencies_s: list[float] = []
        self.timestamps_s: list[float] = []
        self.presentation_times_s: list[float] = []
        self._beeps_s: list[float] = []
        options = {"rtsp_transport": "tcp", "analyzeduration": "500000"}
        source: Any = av.open(str(location), options=options, timeout=10)
        with source:
            self.codecs = [stream.codec_context.name for stream in source.streams]
            self.profile = source.streams.video[0].profile
            source.streams.video[0].codec_context.thread_count = 1
            until_s = time.monotonic() + seconds
            was_silent = False
            for frame in source.decode():
                if (now_s := time.monotonic()) > until_s:
                    break
                if frame.time is None:
                    continue
                if isinstance(frame, av.VideoFrame):
                    self.size_px = frame.width, frame.height
                    plane: Any = frame.planes[0]
                    grey = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)
                    self.timestamps_s.append(read_timestamp(grey[:, : frame.width], now_s))
                    self.latencies_s.append(now_s - self.timestamps_s[-1])
                    self.presentation_times_s.append(frame.time)
                else:
                    loud_indices = np.flatnonzero(abs(frame.to_ndarray()[0]) > 0.2)
                    if len(loud_indices) and was_silent:
                        self._beeps_s.append(frame.time + loud_indices[0] / frame.sample_rate)
                    was_silent = not len(loud_indices)

    @property
    def audio_offsets_s(self) -> list[float]:
        """For each beep, how far the audio lags the video."""
        inside = [
            each
            for each in self._beeps_s
            if self.presentation_times_s[0] < each < self.presentation_times_s[-1]
        ]
        return list(
            (np.interp(inside, self.presentation_times_s, self.timestamps_s) + 0.5) % 1 - 0.5
        )


def capture_when_available(url: str, seconds: float) -> Any:
    def try_capture() -> StreamCapture | None:
        with contextlib.suppress(av.FFmpegError):
            return StreamCapture(url, seconds)
        time.sleep(0.2)
        return None

    return wait_until(try_capture)


def capture_synchronized(url: str, seconds: float) -> StreamCapture:
    """Capture as the second RTSP client: the first can be 0.1 s off until an RTCP report."""
    capture_when_available(url, 0.1)
    return StreamCapture(url, seconds)
