import random
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from firmware_app.errors import FollowcamError
from firmware_app.evaluation.ground_truth import read_boxes
from firmware_app.evaluation.offline import SBC_DETECTOR_LATENCY_S, InlineDetector
from firmware_app.evaluation.plans import ROBUST, RunVariant, plan_runs
from firmware_app.evaluation.runs import score_file, score_runs
from firmware_app.evaluation.scores import Score, compute_ious
from firmware_app.evaluation.sequences import find_sequences
from firmware_app.framing.results import TrackingResult
from testing.scenes import draw_frame, draw_sprite, get_walking_box


@pytest.fixture
def sequence(tmp_path):
    (directory := tmp_path / "set/walk/img").mkdir(parents=True)
    for index in range(30):
        cv2.imwrite(
            str(directory / f"{index}.png"), draw_frame((draw_sprite(), get_walking_box(index)))
        )
    np.savetxt(
        directory.parent / "groundtruth_rect.txt",
        [get_walking_box(index).translate_by(1, 1) for index in range(30)],
    )
    (tmp_path / "sequences.tsv").write_text("name\tattributes\nwalk\tFM,OCC\n")
    return directory.parent


def test_otb_metrics_match_known_values():
    ground_truth = np.array([[0, 0, 100, 100]] * 3 + [[np.nan] * 4])
    boxes = np.array([[0, 0, 100, 100], [25, 0, 100, 100], [500, 0, 9, 9], [0, 0, 5, 5]], float)
    score = Score.from_boxes(boxes, ground_truth, is_tracking=np.array([True, False, True, False]))
    assert (score.auc, score.precision, score.success) == pytest.approx(
        ((20 + 12) / 63, 1 / 3, 2 / 3)
    )
    assert score[-4:] == (2, 1, 2, 1)


def test_ious_and_distances_match_got10k():
    from got10k.utils.metrics import center_error, rect_iou

    boxes, ground_truth = np.random.default_rng(0).uniform(1, 60, (2, 500, 4))
    np.testing.assert_allclose(
        compute_ious(boxes, ground_truth), rect_iou(boxes, ground_truth), atol=1e-9
    )
    assert (
        Score.from_boxes(boxes, ground_truth).precision
        == (center_error(boxes, ground_truth) <= 20).mean()
    )


def test_dsst_boxes_reproduce_the_published_scores(shared):
    score = Score.from_scores(
        [
            score_file(shared / "data/published/DSST", each)
            for each in find_sequences([shared / "data/otb"])
        ]
    )
    assert (round(score.auc, 3), round(100 * score.precision, 1)) == (0.493, 67.1)


@pytest.mark.parametrize(
    "text",
    [
        "2,3,4,5\nNaN,NaN,NaN,NaN",
        "\ufeff2\t3\t4\t5\r\n0\t0\t0\t0\r\n\r\n",
        'x;y;w;h\n"2";"3";"4";"5";\nnan nan nan nan\n;;;\n',
    ],
)
def test_read_boxes_accepts_common_formats(tmp_path, text):
    (tmp_path / "b.txt").write_bytes(text.encode())
    np.testing.assert_equal(read_boxes(tmp_path / "b.txt"), [[1, 2, 4, 5], [np.nan] * 4])


@pytest.mark.parametrize("line", ["", "1,5;2,5;3;4", "1 2 3"])
def test_ambiguous_line_is_reported_by_number(tmp_path, line):
    (tmp_path / "b.txt").write_text(f"1 2 3 4\n{line}\n1 2 3 4\n")
    with pytest.raises(FollowcamError, match="line 2"):
        read_boxes(tmp_path / "b.txt")


@pytest.mark.parametrize("mode", [[], ["--robust"]])
def test_eval_prints_tables_and_draws_plots(sequence, followcam, mode):
    output = followcam("eval", sequence.parent, "--preset", "default,kcf", *mode).output
    assert float(output.split("| default")[1].split("|")[1]) > 0.75
    assert "| OCC (1)" in output
    assert cv2.imread("eval.png") is not None


def test_frame_count_mismatch_is_rejected(sequence, followcam):
    (sequence / "img/29.png").unlink()
    assert (
        "walk: There are 29 frames but 30 ground-truth boxes" in followcam("eval", sequence).output
    )


def test_auc_on_the_other_sequences_exceeds_nanotrack(shared, followcam):
    output = followcam("eval", shared / "data/other").output
    assert float(output.split("| default")[1].split("|")[1]) > 0.597


def test_held_and_wrong_fractions_match_known_values():
    ground_truth = np.array([[0, 0, 100, 100]] * 4 + [[np.nan] * 4] * 2)
    boxes = np.array([[x, 0, 100, 100] for x in (0, 0, 70, 500, 0, 0)], float)
    score = Score.from_boxes(boxes, ground_truth, is_tracking=np.array([1, 0, 1, 1, 1, 0]) > 0)
    assert (score.held_fraction, score.wrong_fraction) == pytest.approx((1 / 4, 2 / 6))


def test_tracker_receives_the_timestamp_of_each_frame(sequence):
    class TimeRecorder:
        def init(self, image, box):
            self.box = box

        def update(self, image, time_s):
            times_s.append(time_s)
            return True, self.box

    times_s = []
    score_runs({"clock": TimeRecorder}, find_sequences([sequence], 10)[0], [RunVariant(1.0, -2)])
    assert times_s == pytest.approx([0.2 * step for step in range(1, 15)])


def test_initial_box_shift_uses_the_seed_of_the_published_results(sequence):
    (plan,) = plan_runs(find_sequences([sequence])[0], [ROBUST[3]], 480)
    seed = "walk Variant(start=0.7, step=1, mirrored=False, shifted=True, most_frames=300)"
    x, _, width, _ = plan.ground_truth[0]
    assert plan.initial_box.x == x + width * random.Random(seed).uniform(-0.1, 0.1)


@pytest.mark.parametrize(("fps", "expected_latency_frames"), [(30, 5), (7, 2), (5, 1)])
def test_detector_latency_in_seconds_is_independent_of_frame_rate(fps, expected_latency_frames):
    detector = InlineDetector(
        SimpleNamespace(labels=["cat"], process_request=lambda _: []), SBC_DETECTOR_LATENCY_S
    )
    detector.submit_request(TrackingResult("acquiring", request=("a request",)), 0.0)
    assert [i for i in range(1, 20) if detector.poll_detections(i / fps) is not None] == [
        expected_latency_frames
    ]


@pytest.fixture
def mot_sequence(sequence):
    """A sequence in the MOT Challenge's layout, at 5 fps."""
    (sequence / "img").rename(sequence / "img1")
    (sequence / "groundtruth_rect.txt").unlink()
    (sequence / "seqinfo.ini").write_text("[Sequence]\nframeRate=5\n")
    (sequence / "gt").mkdir()
    rows = [(i + 1, 7, *get_walking_box(i).translate_by(1, 1), 1) for i in range(30)]
    # Identity 8 occludes identity 7 briefly.
    rows += [(i + 1, 8, *get_walking_box(i).translate_by(5, 9), 1) for i in range(4)]
    rows += [(i + 1, 9, 300, 100, 40, 100, 0) for i in range(30)]  # marked to be ignored
    np.savetxt(sequence / "gt/gt.txt", rows, "%g", ",")
    return sequence


def test_mot_subject_starts_at_its_first_unoccluded_frame(mot_sequence, followcam):
    (subject,) = find_sequences([mot_sequence])[0].subjects
    assert subject.start_frames == list(range(4, 15))
    output = followcam("eval", mot_sequence, "--starts").output
    assert float(output.split("| default")[1].split("|")[1]) > 0.75


def test_mot_label_past_the_last_frame_is_reported(mot_sequence, followcam):
    (mot_sequence / "gt/gt.txt").write_text("frame,id,x,y,w,h\n1,1,5,5,9,9\n31,1,5,5,9,9\n")
    assert "line 3: expected a frame from 1 to 30" in followcam("eval", mot_sequence).output


def test_research_clips_have_36_subjects(shared):
    assert sum(len(each.subjects) for each in find_sequences([shared / "data/clips"])) == 36
