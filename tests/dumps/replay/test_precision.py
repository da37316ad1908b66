"""Large scores, as real models have, open a wide gap between the bounds for fp32 and for 16-bit scores."""

import pytest
import torch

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


def test_an_output_that_no_bound_can_check_is_no_pass(tmp_path, randn):
    q, k, v = (randn(rows, 2, 64, seed=seed) for seed, rows in enumerate((1, 16, 16)))
    q[..., 0], k[..., 0] = 300, -320  # scores near -12000
    with checksame.record(tmp_path) as recorder:
        recorder.attention(q, k, v, torch.full_like(q, 100), sm_scale=0.125)
    report = checksame.replay(tmp_path)
    assert (report.verdict, report.counts()) == ("error", {"unverified": 1})


@pytest.mark.parametrize("fp8_query", [False, True])
def test_products_in_fp8_are_right_for_fp8_queries_or_if_declared(tmp_path, randn, fp8_query):
    q = randn(8, 4, 64)
    codes, k, v = (x.to(torch.float8_e4m3fn) for x in (q, randn(9, 4, 64, seed=1), randn(9, 4, 64, seed=2)))
    weights = (torch.einsum("mhd,nhd->mhn", codes.float(), k.float()) / 8).softmax(-1)
    weights = (weights * 448).to(codes.dtype).float() / 448
    with checksame.record(tmp_path) as recorder:
        out = torch.einsum("mhn,nhd->mhd", weights, v.float()).bfloat16()
        recorder.attention(codes if fp8_query else q, k, v, out, sm_scale=0.125, causal=False)
    report = checksame.replay(tmp_path)
    assert report.ok if fp8_query else "give --precision fp8" in str(report)
    assert checksame.replay(tmp_path, precision="fp8").ok
