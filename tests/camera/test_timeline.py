import numpy as np

from firmware_app.camera.timeline import Timeline


def test_streams_have_equal_offsets_in_every_segment():
    rng = np.random.default_rng(0)
    timeline = Timeline(0.0, 10.0)
    video_times_s = []
    for segment_index in range(200):
        start_s = rng.uniform(0, 1) + 1000 * (segment_index % 3)  # restarts and forward jumps
        duration_s = rng.uniform(2, 4)
        packets = [
            (time_s + rng.uniform(0, 0.01), index, time_s, step_s)
            for index, step_s in enumerate((0.04, 0.021))
            for time_s in np.arange(start_s, start_s + duration_s, step_s)
        ]
        for _, index, time_s, step_s in sorted(packets):
            timeline.add_packet(index, time_s, step_s)
            if index == 0:
                video_times_s.append(time_s + timeline.get_offset_s(0))
        assert timeline.get_offset_s(0) == timeline.get_offset_s(1)
    assert 0 < np.diff(video_times_s).min() < np.diff(video_times_s).max() < 0.07
