import runpy
import subprocess
import sys
from dataclasses import replace
from typing import get_args

import pytest
import torch

from checksame.backends import Contract
from checksame.backends.registry import resolve
from checksame.basics.tensors import bits
from checksame.judge.explain.script import script
from checksame.mutants.model import Model
from checksame.problem import Batch, Case, Request, Rope, Step, Tokens
from checksame.problem.case import Values
from checksame.reference import expected

RIGHT = "checksame.mutants.model:Model"
MIXED = (Request(3, 37), Request(0, 5), Request(2, 0), Request(6, 4), Request(1, 40, prefix=33))
BASE = Case(MIXED, q_heads=4, kv_heads=2, head_dim=64, unused="nan", seed=7)
MLA = Case(MIXED, kind="mla", q_heads=2, unused="zeros")
CASES = {
    **{values: replace(BASE, values=values) for values in get_args(Values)},
    "bf16 level": replace(BASE, values="level", dtype="bf16", focus=3, logits_soft_cap=5.0),
    "bf16 shifted": replace(BASE, values="shifted", dtype="bf16", causal=False, window_left=9),
    "memory": replace(
        BASE,
        layout="HND",
        pools=1,
        layers=2,
        layer=1,
        page_padding=64,
        first_page=3,
        page_gap=1,
        q_layout="fused",
    ),
    "noise": replace(BASE, unused="noise", page_order="shuffled", page_size=3, q_layout="padded"),
    "fp8": replace(
        BASE, fp8_cache=True, k_scale=0.3, v_scale=2.5, fp8_out=True, out_scale=20.0, unused="large"
    ),
    "rope": replace(BASE, rope=Rope(5e5, 4.0), sinks=True, unused="inf", page_size=1),
    "partial rope": replace(BASE, rope=Rope(dim=32, interleaved=True), logits_soft_cap=5.0),
    "level rope": replace(BASE, values="level", dtype="bf16", rope=Rope(), sinks=True),
    "no keys": replace(BASE, requests=(Request(2, 0),)),
    "mla": replace(MLA, values="outliers"),
    "mla pools": replace(MLA, pools=2, q_layout="fused", values="census"),
}
USER_KERNEL = """
import torch

def mine(batch):
    rows, n = batch.q.float(), int(batch.kv_lens[0]) - LOST
    k, v = (x[batch.kv_indices.long()].flatten(0, 1)[:n].float() for x in (batch.k_cache, batch.v_cache))
    weights = (torch.einsum("mhd,nhd->mhn", rows, k) * batch.sm_scale).softmax(-1)
    return torch.einsum("mhn,nhd->mhd", weights, v).to(batch.dtype)
"""


def load(tmp_path, case, backend=RIGHT, contract=Model.contract):
    path = tmp_path / "script.py"
    path.write_text(script(case, backend, "", contract))
    return runpy.run_path(str(path))


def assert_same(got, want):
    got, want = got.cpu(), want.cpu()
    assert got.shape == want.shape
    assert torch.equal(bits(got), bits(want))


@pytest.mark.parametrize("name", CASES)
def test_it_has_the_tensors_and_the_truth_of_the_case(tmp_path, name):
    case = CASES[name]
    made, batch, truth = load(tmp_path, case), Batch(case), expected(case)
    assert_same(made["k"], Tokens.generate(case).k)
    halves = ("ckv", "k_pe", "q_nope", "q_pe") if case.kind == "mla" else ("k_cache", "v_cache")
    for field in ("q", *halves, "qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_len", "block_table"):
        assert_same(made[field], getattr(batch, field))
    for field in ("q", *halves):
        assert made[field].stride() == getattr(batch, field).stride()
    torch.testing.assert_close(made["want"].cpu(), truth.out)
    assert made["main"]() == 0


@pytest.mark.parametrize("precision", ["fp32", "low"])
@pytest.mark.parametrize(
    "name", ["normal", "offset", "tally", "bf16 level", "fp8", "partial rope", "level rope", "mla"]
)
def test_its_bounds_are_those_of_the_harness(tmp_path, name, precision):
    made = load(tmp_path, CASES[name], contract=replace(Model.contract, precision=precision))
    truth = expected(CASES[name], precision=precision)
    rows = truth.lse.isfinite()
    for got, want in ((made["bound"], truth.out_bound), (made["lse_bound"][..., 0], truth.lse_bound)):
        ratio = got.cpu()[rows] / want[rows]
        assert 0.999 < ratio.min() <= ratio.max() < 1.001


@pytest.mark.parametrize(
    ("kernel", "case", "said"),
    [
        ("keys:EmptyRequestUnwritten", BASE, "the output is wrong in 2 of 12 rows, from 3 to 4"),
        ("numbers:EmptyRowLsePositive", BASE, "the LSE is wrong"),
        ("memory:PageTailTimesZero", replace(BASE, page_size=128), "nan, expected"),
    ],
)
def test_it_shows_a_fault(tmp_path, capsys, kernel, case, said):
    assert load(tmp_path, case, f"checksame.mutants.faults.{kernel}")["main"]() == 1
    assert said in capsys.readouterr().out


@pytest.mark.parametrize("lost", [0, 1])
def test_it_runs_a_users_file_without_checksame(tmp_path, lost):
    (tmp_path / "my kernel.py").write_text(USER_KERNEL.replace("LOST", str(lost)))
    message = 'a message with """ and\r\x1b raise SystemExit(3)\n-*- coding: ascii -*- é'
    text = script(Case((Request(1, 700),), q_heads=2), f"{tmp_path}/my kernel.py:mine", message)
    (tmp_path / "run.py").write_text(text, encoding="utf-8")
    (tmp_path / "checksame.py").write_text("raise ImportError")
    ran = subprocess.run([sys.executable, tmp_path / "run.py"], capture_output=True, text=True, check=False)
    assert (ran.returncode, "Traceback" in ran.stderr) == (lost, False)
    assert ("the output is wrong" in ran.stdout) == bool(lost)


def test_some_findings_have_none():
    assert script(BASE, "closure") is None
    assert script(replace(BASE, steps=(Step((Request(1, 4),)),)), "flashinfer-fa2") is None


GQA = Case((Request(1, 37), Request(1, 300)), q_heads=8, kv_heads=2, page_order="shuffled")
LATENT = Case(GQA.requests, kind="mla", q_heads=16, page_size=64, dtype="bf16")
PEERS = [
    *((f"flashinfer-{name}", GQA) for name in ("fa2", "fa3", "decode", "decode-tc")),
    *((name, LATENT) for name in ("flashinfer-fa2", "flashinfer-fa3", "flash-attn", "flashmla")),
    ("flash-attn", replace(GQA, sinks=True, layout="HND", window_left=20)),
    ("flash-attn-unpaged", GQA),
    ("flash-attn-vllm-fa2", GQA),
]


@pytest.mark.parametrize(("backend", "case"), [*PEERS, ("flash-attn-upstream", GQA)])
def test_a_peers_script_is_python_that_never_imports_checksame(backend, case):
    text = script(case, backend, contract=None if case is GQA else Contract(mla=True))
    assert not any("checksame" in name for name in compile(text, "script", "exec").co_names)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "case"), PEERS)
def test_a_peer_passes_its_script(tmp_path, backend, case):
    roster = resolve([], torch.device("cuda"), also=[backend])
    if backend in roster.unavailable:
        pytest.skip(roster.unavailable[backend])
    contract = next(loaded.contract for loaded in roster.backends if loaded.name == backend)
    assert load(tmp_path, case, backend, contract)["main"]() == 0
