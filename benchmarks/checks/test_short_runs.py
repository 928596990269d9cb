"""A few cases of the slower benchmarks, checked against their targets."""

import pytest

from benchmarks import moves
from benchmarks.chaos import run_chaos
from benchmarks.crossing import simulate_crossing


@pytest.mark.parametrize("seed", range(8))
def test_changes_of_subject(seed):
    assert moves.simulate_subject_change(2 * seed).deviation_deg <= 1.5


@pytest.mark.parametrize("seed", range(8))
def test_sudden_losses(seed):
    assert moves.simulate_loss(2 * seed + 1).deviation_deg <= 5


@pytest.mark.parametrize("seed", [11, 18])
def test_real_people_in_a_closed_loop(shared, seed):
    assert simulate_crossing(seed, use_detector=False)[0]


@pytest.mark.slow
@pytest.mark.xdist_group("real clock")
def test_a_short_chaos_run(tmp_path):
    assert run_chaos(tmp_path, fault_count=7, seed=1, is_calibrated=False).failures == []
