"""`followcam benchmark`, and the camera size that `setup` chooses. No test compares real times."""

import pytest
import yaml

from firmware_app.diagnostics import benchmark, workloads
from firmware_app.diagnostics.workloads import RECIPES, STAGES, estimate_fps, measure_stages


def simulate_machine(monkeypatch, megapixel_s):
    """A machine whose only cost is decoding, at `megapixel_s` seconds a megapixel."""
    monkeypatch.setattr(
        benchmark,
        "measure_stages",
        lambda _workload, size_px, _: {"decode": megapixel_s * size_px[0] * size_px[1] / 1e6},
    )


@pytest.mark.parametrize(
    ("core_count", "expected_fps"), [(1, 0.75 / 0.04), (2, 0.75 / 0.02), (8, 0.75 / 0.015)]
)
def test_rate_is_limited_by_the_cores_or_by_the_busiest_thread(core_count, expected_fps):
    times_s = {"decode": 0.012, "convert": 0.005, "follow": 0.01, "encode": 0.013}
    assert estimate_fps(times_s, core_count) == pytest.approx(expected_fps)


@pytest.mark.parametrize("name", RECIPES)
def test_every_stage_of_a_recipe_is_run(name, monkeypatch):
    monkeypatch.setattr(workloads, "_FRAME_COUNT", 2)
    times_s = measure_stages(RECIPES[name], (320, 240), 0.06)
    assert set(times_s) == set(STAGES) - ({"crop", "encode"} if name == "lecture" else set())
    assert min(times_s.values()) > 0


@pytest.mark.parametrize(
    ("megapixel_s", "expected"),
    [
        (0.001, "fits at 1920x1080."),
        (0.02, "fits at 1280x720."),
        (0.2, "does not fit: expect 12 frames a second at 640x480."),
    ],
)
def test_report_gives_the_largest_size_that_fits(followcam, monkeypatch, megapixel_s, expected):
    simulate_machine(monkeypatch, megapixel_s)
    result = followcam("benchmark")
    assert result.exit_code == 0
    assert all(f"- The {name} recipe {expected}" in result.output for name in RECIPES)


@pytest.mark.parametrize(
    ("source", "megapixel_s", "expected"),
    [
        ("/dev/video98", 0.001, {}),
        ("/dev/video98", 0.02, {"width": 1280, "height": 720}),
        ("rpicam", 0.2, {"width": 640}),
    ],
)
def test_setup_lowers_the_size_of_a_local_camera(
    followcam, monkeypatch, tmp_path, source, megapixel_s, expected
):
    simulate_machine(monkeypatch, megapixel_s)
    monkeypatch.setattr("firmware_app.diagnostics.checks.run_checks", lambda *_: [])
    path = tmp_path / "followcam.yaml"
    assert followcam("setup", "--yes", "--camera", source, "--out", path).exit_code == 0
    camera = yaml.safe_load(path.read_text())["camera"]
    assert camera == {"source": source, "hfov_deg": 62} | expected
