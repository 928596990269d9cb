import contextlib
import shutil
import time
from types import SimpleNamespace

import av
import pytest

from firmware_app.camera.files import VideoReader
from firmware_app.camera.packets import AudioSamples
from firmware_app.camera.raw_image import RawImage
from firmware_app.media.audio_encoder import AudioEncoder
from firmware_app.media.h264 import SOFTWARE_ENCODER, RawFrame, VideoEncoder
from firmware_app.media.recorder import VideoRecorder
from firmware_app.media.settings import RecordSettings
from firmware_app.storage.recordings import Recordings
from firmware_app.storage.visits import describe_video, describe_visit
from testing.scenes import draw_frame, draw_sprite, get_walking_box

OLD_NAME = "00000001-20270102T101500Z"


def generate_packets(duration_s):
    encoder = VideoEncoder((SOFTWARE_ENCODER,), 10, None)
    for index in range(10 * duration_s):
        image = RawImage((draw_frame((draw_sprite(), get_walking_box(index % 90))),))
        yield from encoder.encode(RawFrame(image.to_i420(), image.matrix, index / 10))


def test_segments_play_at_the_right_speed_and_the_quota_evicts_only_the_oldest_recordings(tmp_path):
    (tmp_path / "holiday.mkv").write_bytes(bytes(2_000_000))
    (tmp_path / f"followcam-{OLD_NAME}.mkv").write_bytes(bytes(300_000))
    recordings = Recordings(tmp_path, quota_mb=1)
    assert recordings.list_latest("video", 9) == [OLD_NAME]
    assert describe_video(recordings, OLD_NAME)["bytes"] == 300_000
    recorder = VideoRecorder(
        recordings, RecordSettings(video="always", segment_s=2, quota_mb=1), None
    )
    for packet in generate_packets(40):
        recorder.write_packet(packet)
        recordings.run_maintenance()
    recorder.close()
    segments = sorted(tmp_path.glob("followcam-*"))
    assert (tmp_path / "holiday.mkv").exists()
    assert 0.5e6 < sum(path.stat().st_size for path in segments) < 1.1e6
    assert {path.suffix for path in segments} == {".mp4"}
    assert segments[-1].name.startswith("followcam-00000021")
    assert list(VideoReader(segments[-1]))[-1].time_s == pytest.approx(1.9, abs=0.05)


def test_clip_spans_3_s_before_and_after_its_visit(tmp_path):
    recordings = Recordings(tmp_path, quota_mb=100)
    recorder = VideoRecorder(recordings, RecordSettings(video="following"), None)
    for packet in generate_packets(25):
        if packet.time_s == 10.5:
            recorder.begin_clip(name := recordings.begin_recording(), 10.0)
        if 10.5 <= packet.time_s <= 12:
            recorder.extend_clip(packet.time_s)
        recorder.write_packet(packet)
    recorder.end_clip()
    assert list(tmp_path.glob("followcam-*")) == [recordings.get_path(name, "mp4")]
    assert list(VideoReader(recordings.get_path(name, "mp4")))[-1].time_s == pytest.approx(
        8, abs=0.15
    )


def test_quota_evicts_a_whole_visit_and_a_damaged_record_is_listed(tmp_path):
    names = [f"0000000{number}-20270102T101500Z" for number in (1, 2)]
    for name in names:
        for suffix in ("json", "jpg", "mp4"):
            (tmp_path / f"followcam-{name}.{suffix}").write_bytes(bytes(200_000))
    recordings = Recordings(tmp_path, quota_mb=1)
    assert recordings.list_latest("visit", 9) == names[::-1]
    recordings.enforce_quota()
    assert {path.stem for path in tmp_path.iterdir()} == {f"followcam-{names[1]}"}
    assert describe_visit(recordings, names[1])["start"].startswith("2027-01-02T10:15:00")


def test_recording_with_audio_and_dropped_frames_keeps_its_timestamps(tmp_path):
    video = [each for each in generate_packets(6) if round(each.time_s * 10) % 10 in (0, 1, 4, 8)]
    audio = AudioEncoder("aac", 0).encode(AudioSamples(bytes(6 * 48_000 * 4), 0), 0)
    recorder = VideoRecorder(Recordings(tmp_path, 100), RecordSettings(video="always"), "aac")
    for packet in sorted(video + audio, key=lambda each: each.time_s):
        recorder.write_packet(packet)
    recorder.close()
    with av.open(next(tmp_path.glob("*.mp4"))) as file:
        times_s = [float(each.pts * each.time_base) for each in file.demux(video=0) if each.size]
    assert times_s == pytest.approx([each.time_s for each in video], abs=0.002)


class SimulatedDisk:
    """Holds `clip_count` sparse clips of 10 MB, with `free_mb` left."""

    def __init__(self, directory, monkeypatch, clip_count, free_mb, quota_mb=2000):
        self.directory = directory
        self.recordings = Recordings(directory, quota_mb)
        for _ in range(clip_count):
            self.write_clip()
        self.recordings = Recordings(directory, quota_mb)
        self.capacity_mb = 10 * clip_count + free_mb
        monkeypatch.setattr(shutil, "disk_usage", self.get_usage)

    def get_usage(self, _):
        return SimpleNamespace(free=max(self.capacity_mb - 10 * len(self.list_clips()), 0) * 10**6)

    def list_clips(self):
        return sorted(int(path.name[10:18]) for path in self.directory.glob("*.mp4"))

    def write_clip(self):
        with self.recordings.create_file(name := self.recordings.begin_recording(), "mp4") as file:
            file.truncate(10**7)
        self.recordings.end_recording(name)


def test_quota_deletions_are_logged_at_once_and_then_hourly(tmp_path, monkeypatch, caplog):
    disk = SimulatedDisk(tmp_path, monkeypatch, 100, free_mb=5000, quota_mb=20)
    for _ in range(30):
        disk.recordings.enforce_quota()
        disk.write_clip()
    (message,) = caplog.messages
    assert "record.quota_mb (20 MB): 98 in all, 980.0 MB, up to 00000098-" in message
    later_s = time.monotonic() + 3601
    monkeypatch.setattr(time, "monotonic", lambda: later_s)
    disk.recordings.run_maintenance()
    assert "29 in all" in caplog.messages[1]


@pytest.mark.parametrize("free_mb", [0, 20, 49])
def test_nearly_full_disk_rotates_the_oldest_clips(tmp_path, monkeypatch, caplog, free_mb):
    disk = SimulatedDisk(tmp_path, monkeypatch, 20, free_mb)
    for _ in range(40):
        disk.recordings.enforce_quota()
        assert 50e6 <= disk.get_usage(tmp_path).free < 60e6
        disk.write_clip()
    assert disk.list_clips() == list(range(45 - free_mb // 10, 61))
    (message,) = caplog.messages
    assert "50 MB of the disk free" in message


@pytest.mark.parametrize("clip_count", [1, 4])
def test_no_clip_is_deleted_unless_that_leaves_space_to_record(tmp_path, monkeypatch, clip_count):
    disk = SimulatedDisk(tmp_path, monkeypatch, clip_count, free_mb=10)
    with pytest.raises(OSError, match="Errno 28"):
        disk.recordings.enforce_quota()
    assert len(disk.list_clips()) == clip_count


@pytest.mark.parametrize("step_mb", [1, 7, 50])
def test_another_program_that_fills_the_disk_evicts_at_most_50_mb(tmp_path, monkeypatch, step_mb):
    disk = SimulatedDisk(tmp_path, monkeypatch, 30, free_mb=50)
    for _ in range(200):
        disk.capacity_mb -= min(step_mb, disk.get_usage(tmp_path).free // 10**6)
        with contextlib.suppress(OSError):
            disk.recordings.enforce_quota()
    assert disk.list_clips() == list(range(6, 31))
    disk.capacity_mb += 60
    disk.recordings.enforce_quota()
    assert len(disk.list_clips()) == 25


def test_unclosed_recording_holds_all_but_its_last_second(tmp_path):
    recorder = VideoRecorder(Recordings(tmp_path, 100), RecordSettings(video="always"), None)
    for packet in generate_packets(5):
        recorder.write_packet(packet)
    with av.open(next(tmp_path.glob("*.mp4"))) as file:
        assert list(file.decode(video=0))[-1].time >= 4
    recorder.close()
