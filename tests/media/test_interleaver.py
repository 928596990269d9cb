"""Video and audio arrive with different latencies, and leave with the same latency."""

import numpy as np
import pytest

from firmware_app.camera.packets import Packet
from firmware_app.media.interleaver import Interleaver


def measure_delays_s(video_latency_s, audio_latency_s, audio_end_s=10):
    """Return the delay from each packet's timestamp to its release, for video and for audio."""
    video = [Packet(b"", each, "delta") for each in np.arange(0, 10, 1 / 30)]
    audio = [Packet(b"", each, "audio") for each in np.arange(-0.99, audio_end_s, 0.02)]
    latencies_s = {"delta": video_latency_s, "audio": audio_latency_s}
    arrivals = sorted(video + audio, key=lambda each: each.time_s + latencies_s[each.kind])
    first = arrivals.index(video[0])
    interleaver = Interleaver(0, arrivals[:first])
    sent = {"delta": [], "audio": []}
    for packet in arrivals[first:]:
        for each in interleaver.interleave_packet(packet):
            sent[each.kind].append(packet.time_s + latencies_s[packet.kind] - each.time_s)
    return np.array(sent["delta"]), np.array(sent["audio"])


@pytest.mark.parametrize("latencies_s", [(0.2, 0.03), (0.02, 0.15), (0.05, -0.95), (0.02, 1.05)])
def test_both_tracks_have_the_larger_latency(latencies_s):
    video_s, audio_s = measure_delays_s(*latencies_s)
    assert len(video_s) >= 299
    assert len(audio_s) >= 498
    assert np.concatenate([video_s, audio_s]) == pytest.approx(max(latencies_s), abs=0.035)


@pytest.mark.parametrize("latencies_s", [(0.2, 0.03), (0.02, 1.6)])
def test_first_packets_are_released_together_even_with_delayed_audio(latencies_s):
    video_s, audio_s = measure_delays_s(*latencies_s)
    assert video_s[0] == pytest.approx(audio_s[0] + 0.01)


@pytest.mark.parametrize(("audio_latency_s", "end_s"), [(1.6, 10), (0.05, 2), (0.05, -1)])
def test_missing_audio_does_not_delay_video(audio_latency_s, end_s):
    video_s, _ = measure_delays_s(0.02, audio_latency_s, end_s)
    assert len(video_s) == 300
    assert video_s[120:] == pytest.approx(0.02)
