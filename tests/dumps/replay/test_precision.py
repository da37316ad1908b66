"""Large scores, as real models have, open a wide gap between the bounds for fp32 and for 16-bit scores."""

import pytest

import checksame


@pytest.fixture
def recorded(tmp_path, randn, attend):
    def write(seed=0, scale=0.125, wide=False, **fault):
        q, k, v = randn(6, 4, 64, seed=seed), randn(40, 2, 64, seed=100 + seed), randn(40, 2, 64, seed=200)
        q[..., 0], k[..., 0] = 16, 16  # lifts every score by 32
        tensors = q, k, v, attend(q, k, v, scale, **fault)[0]
        with checksame.record(tmp_path, overwrite=True) as recorder:
            recorder.attention(*(x.float() if wide else x for x in tensors), sm_scale=0.125)
        return tmp_path

    return write


@pytest.mark.parametrize("seed", range(8))
def test_16_bit_scores_are_no_fault(recorded, seed):
    folder = recorded(seed, narrow_scores=True)
    assert checksame.replay(folder).counts() == {"lower precision": 1}
    assert checksame.replay(folder, strict=True).verdict == "fail"


def test_a_fault_under_the_wider_bound_is_still_named(recorded, monkeypatch):
    folder = recorded(scale=0.1375)
    assert "it used scale 0.13" in checksame.replay(folder).headline()
    monkeypatch.setattr("checksame.judge.tensors.fault_within_wide_bound", lambda suspect: None)
    assert checksame.replay(folder).counts() == {"lower precision": 1}


def test_tensors_saved_as_fp32_keep_their_bound(recorded):
    assert checksame.replay(recorded(wide=True), backends="torch").counts() == {"right": 1}
    assert checksame.replay(recorded(wide=True, hide=-1)).verdict == "fail"
