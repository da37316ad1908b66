import runpy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from checksame.backends.registry import resolve
from checksame.basics.tensors import bits
from checksame.cli.main import app
from checksame.mutants.model import Model
from checksame.problem import Batch, Case, Request, Rope, Step
from checksame.reference import expected
from checksame.report.script.runtime import load
from checksame.report.script.write import write_script

CPU = torch.device("cpu")
MIXED = (Request(3, 37), Request(0, 5), Request(2, 0), Request(6, 4), Request(1, 40, prefix=33))
BASE = Case(MIXED, q_heads=4, kv_heads=2, head_dim=64, unused="nan", seed=7)
MLA = Case(MIXED, kind="mla", q_heads=2, unused="zeros")
PLAIN = Case((Request(3, 70), Request(1, 9)), q_heads=2, head_dim=64)
CASES = {
    "views": replace(BASE, layout="HND", pools=1, layers=2, layer=1, page_padding=64, first_page=3),
    "fused": replace(PLAIN, q_layout="fused", unused="nan", page_gap=1),
    "fp8": replace(BASE, fp8_cache=True, k_scale=0.3, fp8_out=True, out_scale=20.0, q_layout="padded"),
    "options": replace(BASE, rope=Rope(5e5, 4.0), sinks=True, window_left=9, freed_pages=True, dtype="bf16"),
    "no keys": replace(BASE, requests=(Request(2, 0),)),
    "mla": MLA,
    "mla pools": replace(MLA, pools=2, q_layout="fused"),
}
# Decorated, and using the rest of checksame's names as a user's file would.
USER_KERNEL = """
import torch
import checksame
from checksame.backends import Contract, Unavailable

@checksame.backend(prefill=False, declines=lambda case: None)
def mine(batch: checksame.Batch):
    if batch.case.group > 1:
        raise checksame.Unsupported("no GQA")
    k, v = (x[LOST:].float() for x in batch.unpaged())
    weights = (torch.einsum("mhd,nhd->mhn", batch.q.float(), k) * batch.sm_scale).softmax(-1)
    return torch.einsum("mhn,nhd->mhd", weights, v).to(batch.dtype)

class Mine:
    contract = Contract(prefill=False)
    def __init__(self, device): ...
    def run(self, batch, out):
        out.copy_(mine(batch))
"""


def saved(case, contract=Model.contract):
    return load(write_script(case, "a.py:kernel", "", contract).data, CPU)


def save(folder, *arguments):
    script = write_script(*arguments)
    (folder / "finding.pt.xz").write_bytes(script.data)
    (folder / "finding.py").write_text(script.text, encoding="utf-8")
    return folder / "finding.py"


def status_of(path):
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(path), run_name="__main__")
    return exit.value.code


def assert_same(got, want):
    assert (got.shape, got.stride(), got.dtype) == (want.shape, want.stride(), want.dtype)
    assert torch.equal(bits(got), bits(want))


@pytest.mark.parametrize("name", CASES)
def test_the_data_is_the_batch_and_its_truth(name):
    case = CASES[name]
    data, batch, truth = saved(case), Batch(case), expected(case)
    halves = ("ckv", "k_pe") if case.kind == "mla" else ()
    for field in [name for name in vars(batch) if name[0] != "_"] + ["k_cache", "v_cache", *halves]:
        if isinstance(want := getattr(batch, field), torch.Tensor):
            assert_same(getattr(data.batch, field), want)
        elif want is None or isinstance(want, int | float | str | torch.dtype):
            assert getattr(data.batch, field) == want
    assert_same(data.batch.unpaged()[0], batch.unpaged()[0])
    assert (data.batch.case.group, data.batch.out_shape) == (case.group, batch.out_shape)
    assert torch.equal(data.out.value, truth.out.float())
    torch.testing.assert_close(data.out.bound, truth.out_bound, rtol=1e-3, atol=0)


def test_memory_beside_a_view_keeps_its_poison():
    q = saved(CASES["fused"]).batch.q
    assert q.as_strided((len(q), q.stride(0)), (q.stride(0), 1))[:, q[0].numel() :].isnan().all()


def test_pointers_lead_to_the_loaded_pages():
    batch = saved(replace(PLAIN, pointers=True, pools=1, layout="HND", page_order="reversed")).batch
    assert batch.page_pointers.tolist() == [batch.pages[i].data_ptr() for i in batch.kv_indices]


@pytest.mark.parametrize("case", [PLAIN, replace(MLA, pools=2)], ids=["paged", "mla"])
def test_a_vast_pool_makes_a_small_file(case):
    case = replace(case, first_page=2**31 // (16 * 512), unused="noise")
    data = write_script(case, "a.py:kernel").data
    assert len(data) < 2**20
    got, want = (batch.v_cache[batch.kv_indices] for batch in (load(data, CPU).batch, Batch(case)))
    assert_same(got, want)


def test_it_follows_the_contract():
    data = saved(BASE, replace(Model.contract, lse_base=2, empty_lse=None, precision="low"))
    truth = expected(BASE, precision="low")
    seen = truth.lse.isfinite()
    assert torch.equal(data.lse.bound.isnan(), ~seen)
    torch.testing.assert_close(data.lse.value[seen] * 0.69314718, truth.lse[seen].float())
    torch.testing.assert_close(data.out.bound, truth.out_bound, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("kernel", "case", "said"),
    [
        ("model:Model", BASE, "the result is right"),
        ("faults.keys:EmptyRequestUnwritten", BASE, "the output is wrong in 2 of 12 rows, from 3 to 4"),
        ("faults.numbers:EmptyRowLsePositive", BASE, "the LSE is wrong"),
        ("faults.memory:PageTailTimesZero", replace(BASE, page_size=128), "nan, expected"),
    ],
)
def test_it_shows_a_fault(tmp_path, capsys, kernel, case, said):
    status = status_of(save(tmp_path, case, f"checksame.mutants.{kernel}", "", Model.contract))
    assert status == (kernel != "model:Model")
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(("target", "lost"), [("my kernel.py:mine", 1), ("package.kernel:Mine", 0)])
def test_it_runs_without_checksame_and_from_another_folder(tmp_path, monkeypatch, target, lost):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "package").mkdir()
    for name in ("my kernel.py", "package/kernel.py"):
        (tmp_path / name).write_text(USER_KERNEL.replace("LOST", str(lost)))
    message = 'a message with """ and\r\x1b raise SystemExit(3)\n-*- coding: ascii -*- é'
    (saves := tmp_path / "failures").mkdir()
    (saves / "checksame.py").write_text("raise ImportError")
    path = save(saves, Case((Request(1, 700),), q_heads=2), target, message)
    ran = subprocess.run([sys.executable, path], capture_output=True, text=True, check=False, cwd="/")
    assert (ran.returncode, "Traceback" in ran.stderr) == (lost, False)
    assert ("the output is wrong" in ran.stdout) == bool(lost)


WITH_MOD = """
import torch
import checksame

@checksame.backend(mask_mod=lambda b, h, q, k: (q - k + h) % 3 != 1, prefill=False)
def mine(batch):
    k, v = (x.float().repeat_interleave(batch.q.shape[1] // x.shape[1], 1) for x in batch.unpaged())
    masks = [[batch.mask(i, head=HEAD) for i in range(len(batch.q))] for h in range(batch.q.shape[1])]
    seen = torch.stack([torch.block_diag(*own) for own in masks])
    scores = torch.einsum("mhd,nhd->hmn", batch.q.float(), k) * batch.sm_scale
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("hmn,nhd->mhd", weights, v).to(batch.dtype)
"""


def test_a_kernel_with_its_own_mask_mod_gets_a_script_from_its_worker(tmp_path):
    (kernel := tmp_path / "with_mod.py").write_text(WITH_MOD.replace("HEAD", "0"))
    words = f"fuzz -b {kernel}:mine --examples 20 --seed 0 --jobs 1 --max-findings 1"
    ran = CliRunner().invoke(app, [*words.split(), "--device", "cpu", "--save", str(tmp_path / "f")])
    assert ran.exit_code == 1
    (script,) = (tmp_path / "f").glob("*.py")
    assert status_of(script) == 1
    kernel.write_text(WITH_MOD.replace("HEAD", "int(h)"))
    assert status_of(script) == 0


def test_a_missing_kernel_is_not_a_wrong_result(tmp_path):
    assert status_of(save(tmp_path, PLAIN, "absent.py:kernel")) == 2


def test_the_released_function_gives_one_file(tmp_path):
    from checksame.explain.script import script

    (tmp_path / "one.py").write_text(script(BASE, "checksame.mutants.model:Model"))
    assert status_of(tmp_path / "one.py") == 0


def test_some_findings_have_none():
    assert write_script(BASE, "closure") is None
    assert write_script(BASE, "torch") is None
    assert write_script(replace(BASE, steps=(Step((Request(1, 4),)),)), "flashinfer-fa2") is None
    assert write_script(Case((Request(9000, 9000),)), "flashinfer-fa2") is None


GQA = Case((Request(1, 37), Request(1, 300)), q_heads=8, kv_heads=2, page_order="shuffled")
LATENT = Case(GQA.requests, kind="mla", q_heads=16, page_size=64, dtype="bf16")
FP8 = {"fp8_query": True, "q_scale": 0.7, "fp8_cache": True, "k_scale": 0.3}
PEERS = [
    *((f"flashinfer-{name}", GQA) for name in ("fa2", "fa3", "decode", "decode-tc")),
    *((name, LATENT) for name in ("flashinfer-fa2", "flashinfer-fa3", "flash-attn", "flashmla")),
    ("flash-attn", replace(GQA, sinks=True, layout="HND", window_left=20)),
    ("flash-attn-unpaged", GQA),
    ("flash-attn-vllm-fa2", GQA),
    ("flash-attn", replace(GQA, dtype="bf16", **FP8)),
    ("flashinfer-fa2", replace(GQA, custom_mask="random")),
    ("flashinfer-xqa", GQA),
    ("flashmla-fp8", replace(LATENT, **FP8)),
    ("flashmla-sparse-decode", replace(LATENT, top_k=100, cache_format="fp8_ds_mla")),
    ("flashmla-sparse-prefill", replace(LATENT, top_k=100, topk_lens=True)),
]


@pytest.mark.parametrize(
    ("backend", "version", "option"),
    [
        ("flashinfer-decode-tc", "0.7.8", "kernel='decode-tc'"),
        ("flash-attn", "flash_attn 2.8.3, FA2", "build='upstream'"),
        ("flash-attn-unpaged", "vllm 0.35.0, FA2", "build='vllm-fa2', paged=False"),
        ("flashmla", "flash_mla 1.0", "package='flash_mla'"),
        ("flashmla-sparse-prefill", "vllm 0.26.0", "head_counts=(64, 128)"),
        ("flashmla-sparse-decode", "flash_mla 1.0", "module='flash_mla'"),
        ("flashmla-fp8", "vllm 0.35.0", "DenseFp8Call, device=device"),
        ("flashinfer-xqa", "0.7.8", "XqaCall, device=device"),
    ],
)
def test_a_peers_script_calls_the_same_build_and_never_imports_checksame(backend, version, option):
    text, names = write_script(PLAIN, backend, version=version).text, {"__name__": "script"}
    assert option in text
    assert "from checksame" not in text
    exec(text, names)
    assert "main" in names


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "case"), PEERS)
def test_a_peer_passes_its_script(tmp_path, backend, case):
    roster = resolve([], torch.device("cuda"), also=[backend])
    if backend in roster.unavailable:
        pytest.skip(roster.unavailable[backend])
    loaded = next(each for each in roster.backends if each.name == backend)
    assert status_of(save(tmp_path, case, backend, "", loaded.contract, loaded.version)) == 0
