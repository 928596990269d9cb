"""CPU time of `Follower.update` with its detector, beside NanoTrack's.

Both get each frame at the video's true rate, so both run with cold caches and at the same speed
of the machine. The follower's time is the process's, less that of decoding and of NanoTrack.
"""

import time
from collections import Counter
from itertools import islice

import click
import cv2

from benchmarks.peers import PEERS
from firmware_app import Follower
from firmware_app.camera.files import VideoReader
from firmware_app.evaluation.report import format_table
from testing.dataset_paths import SHARED_DIRECTORY

# The video in data/, and the start in seconds.
CLIPS = {
    "lecture": ("clips/lecture.mp4", 120),
    "ADL-Rundle-6": ("clips/ADL-Rundle-6/video.mp4", 0),
    "PETS09-S2L1": ("clips/PETS09-S2L1/video.mp4", 0),
    "ETH-Pedcross2": ("subjects/ETH-Pedcross2/video.mp4", 0),
}


def measure_clip(name: str, seconds: float) -> list[str]:
    path, start_s = CLIPS[name]
    video = VideoReader(SHARED_DIRECTORY / "data" / path)
    frames = list(islice(video, round(start_s * video.fps), round((start_s + seconds) * video.fps)))
    peer, peer_costs_s, states = None, [], Counter()
    with Follower("person") as follower:
        offset_s = time.monotonic() - frames[0].time_s
        process_start_s, thread_start_s = time.process_time(), time.thread_time()
        for image, time_s in frames:
            time.sleep(max(offset_s + time_s - time.monotonic(), 0))
            result = follower.update(image, time_s)
            states[result.state] += 1
            if not (peer or result.box):
                continue
            before_s = time.thread_time()
            if peer is None:
                peer = PEERS["NanoTrack"]()
                peer.init(image, result.box)
            peer.update(image)
            peer_costs_s.append(time.thread_time() - before_s)
        thread_s = time.thread_time() - thread_start_s - sum(peer_costs_s)
        total_s = time.process_time() - process_start_s - sum(peer_costs_s)
    peer_ms = 1e3 * sum(peer_costs_s[1:]) / len(peer_costs_s[1:])
    total_ms, update_ms = 1e3 * total_s / len(frames), 1e3 * thread_s / len(frames)
    return [
        name,
        *(f"{each:.1f}" for each in (update_ms, total_ms - update_ms, peer_ms)),
        f"{total_ms / peer_ms:.2f}",
        f"{states['tracking'] / len(frames):.0%}",
    ]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CLIPS)))
@click.option("--seconds", default=30.0, help="Of each clip, at most.")
def main(names: tuple[str, ...], seconds: float) -> None:
    cv2.setNumThreads(1)
    heading = ["CPU ms a frame", "`update`", "Detector", "NanoTrack", "Ratio", "Tracking"]
    print(format_table(heading, [measure_clip(name, seconds) for name in names or CLIPS]))


if __name__ == "__main__":
    main()
