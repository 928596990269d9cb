"""Measures the video output's CPU time, memory and latency, and the visit listing's latency."""

import contextlib
import itertools
import json
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import click
import cv2
import numpy as np

from benchmarks.memory import HEADING, PeakMemory
from firmware_app.camera.files import VideoReader
from firmware_app.evaluation.report import format_table
from firmware_app.images import to_jpeg
from firmware_app.simulation.drawing import draw_street
from testing.daemon_harness import DaemonHarness
from testing.dataset_paths import SHARED_DIRECTORY
from testing.streaming import (
    MediaMtx,
    SimulatedMicrophone,
    capture_when_available,
    create_timestamped_source,
    iter_ticks,
)

HD = (1920, 1080)
UHD = (3840, 2160)
SOLO_CLIP = "juggler.mp4"
CROWD_CLIP = "ADL-Rundle-6/video.mp4"
CROPPED = {"gimbal": {"protocol": "digital"}, "framing": {"shot": "waist"}}
RECORDED = {"record": {"video": "always", "segment_s": 3600}}
PUBLISHED = CROPPED | RECORDED | {"publishes": True}
CASES = {
    "1080p H.264 to 720p, published with audio and recorded": (SOLO_CLIP, HD, "h264", PUBLISHED),
    "The same in a crowd": (CROWD_CLIP, HD, "h264", PUBLISHED),
    "The same as the first, from MJPEG": (SOLO_CLIP, HD, "mjpeg", PUBLISHED),
    "1080p H.264, no output": (SOLO_CLIP, HD, "h264", CROPPED),
    "1080p H.264, copied to a recording": (SOLO_CLIP, HD, "h264", RECORDED),
    "4K H.264, copied to a recording": (SOLO_CLIP, UHD, "h264", RECORDED),
    "4K MJPEG, recorded at 1080p": (SOLO_CLIP, UHD, "mjpeg", RECORDED),
}


@contextlib.contextmanager
def run_daemon(
    publishes: bool = False, **sections: object
) -> Iterator[tuple[DaemonHarness, MediaMtx]]:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        directory = Path(name)
        server = stack.enter_context(
            contextlib.closing(MediaMtx(shutil.which("mediamtx"), directory))
        )
        microphone = stack.enter_context(contextlib.closing(SimulatedMicrophone(directory)))
        output = {"publish": server.build_url("stage"), "audio": "mic"} if publishes else None
        harness = DaemonHarness(
            directory, **{"gimbal": None, "target": None, "output": output} | sections
        )
        stack.callback(harness.close)
        harness.live.close()  # no gimbal is simulated
        yield harness.start(launcher=microphone.environment), server


def _write_h264_file(clip: str, size_px: tuple[int, int], path: Path, seconds: float) -> None:
    """Write a five-second loop for `seconds`, encoded like a network camera's stream."""
    rate = f"{4 * size_px[0] // 1280}M"
    options = {"preset": "veryfast", "tune": "zerolatency", "g": "30", "b": rate}
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 30, options, width=size_px[0], height=size_px[1])
        frames = (
            av.VideoFrame.from_ndarray(each, "bgr24")
            for each in _read_ping_pong_images(clip, size_px)
        )
        packets = [(bytes(p), p.is_keyframe) for frame in frames for p in stream.encode(frame)]
        for index, (data, is_keyframe) in zip(range(round(30 * seconds)), itertools.cycle(packets)):
            packet = av.Packet(data)
            packet.stream = stream
            packet.time_base = Fraction(1, 30)
            packet.is_keyframe = is_keyframe
            packet.pts = index
            packet.dts = index
            file.mux(packet)


def _read_ping_pong_images(clip: str, size_px: tuple[int, int]) -> Iterator[np.ndarray]:
    """Return 75 frames forwards and then backwards, which loop without a cut."""
    video = VideoReader(SHARED_DIRECTORY / "data/clips" / clip)
    images = [frame.image for frame in itertools.islice(video, 75)]
    return (cv2.resize(image, size_px) for image in images + images[::-1])


def measure_cost(
    directory: str, seconds: float, clip: str, size_px: tuple, codec: str, sections: dict
) -> list:
    if codec == "h264":
        _write_h264_file(clip, size_px, path := Path(directory, "camera.mp4"), seconds + 30)
        sections = sections | {"camera": {"source": str(path)}}
    else:
        jpegs = [to_jpeg(image) for image in _read_ping_pong_images(clip, size_px)]

        def generate_jpegs() -> Iterator[bytes]:
            return (jpeg for _, jpeg in zip(iter_ticks(1 / 30), itertools.cycle(jpegs)))

        sections = sections | {"images": generate_jpegs}
    with run_daemon(target={"class": "person"}, **sections) as (harness, _):
        with contextlib.closing(PeakMemory(harness.process.pid)) as startup_memory:
            harness.wait_for_state("tracking")
            time.sleep(8)
        before = harness.status
        processes = harness.processes
        for each in processes:
            each.cpu_percent()
        with contextlib.closing(PeakMemory(harness.process.pid, interval_s=2)) as steady_memory:
            time.sleep(seconds)
        cpu_percents = [each.cpu_percent() for each in processes]
        after = harness.status
        harness.process.terminate()
        harness.process.wait()
        return [
            f"{sum(cpu_percents):.0f}% ({cpu_percents[-1]:.0f}%)",
            str(max(startup_memory.peak, steady_memory.peak)),
            f"{(after['frame'] - before['frame']) / seconds:.1f}",
            str(after["dropped"] - before["dropped"]),
            _measure_recorded_fps(harness.directory, seconds),
        ]


def _measure_recorded_fps(directory: Path, seconds: float) -> str:
    for path in sorted(directory.glob("state/recordings/*.mp4"))[:1]:
        with av.open(path) as video:
            times_s = [float(p.pts * p.time_base) for p in video.demux(video=0) if p.size]
        return f"{sum(time_s > times_s[-1] - seconds for time_s in times_s) / seconds:.1f}"
    return "none"


def measure_latency(minutes: float) -> None:
    """Print latency, audio offset and recovery times. The microphone's clock is 300 ppm slow."""
    images = create_timestamped_source(cv2.resize(draw_street()[500:1040, :960], HD))
    with run_daemon(True, images=images) as (harness, server):
        capture = capture_when_available(server.build_url("stage"), 60 * minutes)
        latencies_ms = 1e3 * np.percentile(capture.latencies_s[30:], [50, 99, 100])
        print("Latency, ms: median {:.0f}, 99th {:.0f}, max {:.0f}".format(*latencies_ms))
        offsets_ms = 1e3 * np.array(capture.audio_offsets_s[2:])
        print(
            f"Audio lag behind video, ms: {offsets_ms.min():.0f} to {offsets_ms.max():.0f}, "
            f"and {offsets_ms[-1]:.0f} after {minutes:g} minutes"
        )
        for name in ("server", "encoder"):
            dropped = harness.status["dropped"]
            start_s = time.monotonic()
            if name == "server":
                server.close()
                server.start()
            else:
                (encoder,) = (each for each in harness.processes if "encoder" in each.cmdline()[-1])
                encoder.send_signal(signal.SIGKILL)
            time.sleep(0.2)  # let packets in flight drain
            capture = capture_when_available(server.build_url("stage"), 1)
            recovery_s = capture.timestamps_s[0] + capture.latencies_s[0] - start_s
            print(
                f"Killing the {name}: a new client's video resumes {recovery_s:.1f} s later, "
                f"and the loop dropped {harness.status['dropped'] - dropped} frames"
            )


def measure_visit_listing(count: int) -> str:
    with tempfile.TemporaryDirectory() as state_directory:
        (directory := Path(state_directory, "recordings")).mkdir()
        record = json.dumps({"version": 1, "class": "cat", "start": "2027-01-01T00:00:00Z"})
        for number, suffix in itertools.product(range(count), ("json", "jpg", "mp4")):
            (directory / f"followcam-{number + 1:08d}-20270101T000000Z.{suffix}").write_text(record)
        images = create_timestamped_source(draw_street()[:240, :320])
        with run_daemon(images=images, state_dir=state_directory) as (harness, _):
            harness.wait_for_state("waiting")
            times_ms = []
            for before in [count + 1, count // 2 + 11] * 50:
                start_s = time.perf_counter()
                page = f"/api/visits?limit=20&before={before:08d}-20270101T000000Z"
                assert len(json.loads(harness.request("GET", page)[1])["visits"]) == 20
                times_ms.append(1e3 * (time.perf_counter() - start_s))
    return f"{statistics.median(times_ms):.1f} ms, and {times_ms[0]:.0f} ms just after a start"


@click.command(help=__doc__)
@click.option("--seconds", default=30.0, help="Duration of each CPU and memory measurement.")
@click.option("--minutes", default=10.0, help="Duration of the latency measurement.")
@click.option("--only", default="", help="Run only the cases whose name contains this text.")
def main(seconds: float, minutes: float, only: str) -> None:
    subprocess.run([sys.executable, "-m", "firmware_app.service.warm_up"], check=True)
    heading = ["30 fps", "Of a core (daemon alone)", f"Peak {HEADING}", "Tracked fps"]
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            [n, *measure_cost(directory, seconds, *case)] for n, case in CASES.items() if only in n
        ]
    print(format_table([*heading, "Dropped", "Recorded fps"], rows))
    for count in () if only else (20, 20_000):
        print(f"A page of 20 visits among {count}: {measure_visit_listing(count)}")
    if minutes:
        measure_latency(minutes)


if __name__ == "__main__":
    main()
