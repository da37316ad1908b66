import json
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import checksame
from checksame.dumps.read.producers import read_dump
from checksame.problem import Batch, Case, Request
from checksame.recording import RecordingWarning
from checksame.reference import expected

MANIFEST = "checksame-manifest.jsonl"


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))


def entries(folder):
    return {tuple(entry.key[:3]): entry for entry in read_dump(str(folder)).entries}


def values(entry):
    return torch.tensor(entry.value.load().numbers())


def test_layers_are_kept_by_step_and_before_in_place_changes(tmp_path):
    net, x = model(), torch.ones(2, 8)
    with checksame.record(tmp_path, net):
        net(x)
        net(2 * x)
    net(x)
    found = entries(tmp_path)
    order = [(None, "input"), (0, "0"), (1, "1"), (2, "2"), (None, "output")]
    assert list(found) == [(step, *place) for step in (0, 1) for place in order]
    assert torch.equal(values(found[1, 0, "0"]), net[0](2 * x))
    assert values(found[1, 0, "0"]).min() < 0


def test_two_runs_diff_to_the_layer(tmp_path):
    for side, net in (("a", model()), ("b", model())):
        with checksame.record(tmp_path / side, net, inputs=True), torch.no_grad():
            net(torch.ones(2, 8))
            net[2].bias += side == "b"
            net(torch.ones(2, 8))
    first = checksame.diff(tmp_path / "a", tmp_path / "b").first_divergence
    assert (first.step, first.layer, first.name, first.inputs_agreed) == (1, 2, "2", True)


def test_filters(tmp_path):
    net = model()
    with checksame.record(tmp_path, net, layers="1-", exclude="1", steps=1):
        for _ in range(3):
            net(torch.ones(8))
    assert list(entries(tmp_path)) == [(1, 2, "2")]


def test_any_tensor_and_any_name(tmp_path):
    name, whole = "../<b>é\n", torch.arange(10**5.0).view(100, -1)
    with checksame.record(tmp_path / "run") as recorder:
        recorder.next_step(7)
        checksame.current_recorder().tensor(name, whole.T[:2, :3], layer=4)
        recorder.tensor("fp8", torch.ones(2).to(torch.float8_e4m3fn))
        with pytest.warns(RecordingWarning, match="odd cannot be stored"):
            recorder.tensor("odd", torch.ones(2, dtype=torch.complex128))
    assert torch.equal(values(entries(tmp_path / "run")[7, 4, name]), whole.T[:2, :3])
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 1000
    assert checksame.current_recorder() is None


def test_the_cap_ends_the_recording_and_not_the_run(tmp_path):
    with checksame.record(tmp_path, max_bytes="1 KB") as recorder:
        recorder.tensor("first", torch.ones(200))
        with pytest.warns(RecordingWarning, match="cap of 1,024 bytes"):
            recorder.tensor("too large", torch.ones(200))
        recorder.tensor("would fit", torch.ones(1))
    assert list(entries(tmp_path)) == [(0, None, "first")]
    assert "before step 0, too large" in str(checksame.diff(tmp_path, tmp_path))


def test_an_earlier_recording_is_kept_unless_told(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for overwrite, names in ((False, "abc"), (True, "d")):
        with checksame.record(tmp_path, overwrite=overwrite) as recorder:
            for name in names:
                recorder.tensor(name, 1)
    with pytest.raises(checksame.ChecksameError, match="overwrite=True"):
        checksame.record(tmp_path).__enter__()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000000.safetensors", MANIFEST, "notes.txt"]


def test_graph_replays_and_captures_warn(tmp_path, monkeypatch):
    replays, net = [], model()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay := lambda graph: replays.append(graph))
    with checksame.record(tmp_path / "replay", net):
        net(torch.ones(8))
        with pytest.warns(RecordingWarning, match="CUDA-graph replay"):
            torch.cuda.CUDAGraph.replay("graph")
    assert (replays, torch.cuda.CUDAGraph.replay) == (["graph"], replay)
    monkeypatch.setattr("checksame.recording.recorder._capturing", lambda: True)
    with (
        pytest.warns(RecordingWarning, match="CUDA-graph replay"),
        checksame.record(tmp_path / "capture", net),
    ):
        net(torch.ones(8))
    assert not entries(tmp_path / "capture")


@pytest.mark.gpu
def test_a_real_capture_survives_the_hooks(tmp_path):
    net, x, graph = model().cuda(), torch.ones(2, 8, device="cuda"), torch.cuda.CUDAGraph()
    with warnings.catch_warnings(record=True) as seen, torch.no_grad(), checksame.record(tmp_path, net):
        warnings.simplefilter("always")
        eager = net(x)
        with torch.cuda.graph(graph):
            out = net(x)
        graph.replay()
    assert torch.equal(out, eager)
    assert any(warning.category is RecordingWarning for warning in seen)


KILLED = """
import os, signal, sys, checksame
with checksame.record(sys.argv[1]) as recorder:
    for layer in range(3):
        recorder.tensor("x", [1.0, layer], layer)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_process_leaves_a_readable_dump(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=False).returncode == -9
    (tmp_path / "000003.safetensors").write_bytes(b"half")  # as if it had died a moment later
    with (tmp_path / MANIFEST).open("a") as manifest:
        manifest.write('{"file": "0000')
    report = checksame.assert_same(tmp_path, tmp_path)
    assert (len(report.comparisons), "cut short" in str(report)) == (3, True)


def test_damage_and_newer_formats_are_refused(tmp_path):
    with checksame.record(tmp_path) as recorder:
        recorder.tensor("x", 1.0)
        recorder.tensor("y", 1.0)
    (tmp_path / "000000.safetensors").unlink()
    report = checksame.diff(tmp_path, tmp_path)
    assert (report.verdict, len(report.comparisons)) == ("error", 1)
    (tmp_path / MANIFEST).write_text(json.dumps({"format": 2}) + "\n")
    with pytest.raises(checksame.ChecksameError, match="has format 2"):
        checksame.diff(tmp_path, tmp_path)


def call(**settings):
    case = Case((Request(3, 40), Request(1, 16)), q_heads=4, dtype="bf16", unused="nan", **settings)
    batch, truth = Batch(case), expected(case)
    return batch, truth.out.to(batch.dtype), truth.lse.float()


def test_every_spelling_of_a_call_is_the_same_call(tmp_path):
    shape = {"kv_heads": 2, "head_dim": 64}
    batch, out, lse = call(**shape, page_order="shuffled", page_gap=50)
    with checksame.record(tmp_path / "ragged") as recorder:
        names = ("qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_len", "sm_scale")
        result = recorder.attention(
            batch.q, batch.k_cache, batch.v_cache, **{n: getattr(batch, n) for n in names}
        )
        batch.q.zero_()
        result(out.flatten(1), lse)
    assert sum(path.stat().st_size for path in tmp_path.glob("ragged/*")) < batch.k_cache.nbytes / 10
    batch = call(**shape, layout="HND", page_size=8)[0]
    given = {"qo_lens": [3, 1], "kv_lens": batch.kv_lens, "sm_scale": 0.125}
    with checksame.record(tmp_path / "blocks") as recorder:
        table = {"block_table": batch.block_table, "layout": "HND", **given}
        recorder.attention(
            batch.q, batch.k_cache, batch.v_cache, out, lse=lse * 1.442695, lse_base=2, **table
        )
    with checksame.record(tmp_path / "unpaged") as recorder:
        recorder.attention(batch.q, *batch.unpaged(), out, lse=lse, **given)
    for other in ("blocks", "unpaged"):
        report = checksame.assert_same(tmp_path / "ragged", tmp_path / other)
        assert [found.standing for found in report.comparisons[-2].recomputed] == ["right", "right"]


def test_mla_and_a_table_that_leaves_the_pool(tmp_path):
    batch, out, _ = call(kind="mla")
    given = {"qo_indptr": batch.qo_indptr, "kv_lens": batch.kv_lens, "sm_scale": batch.sm_scale, "out": out}
    with checksame.record(tmp_path) as recorder:
        recorder.attention((batch.q_nope, batch.q_pe), batch.kv_cache, block_table=batch.block_table, **given)
        recorder.attention(batch.q, (batch.ckv, batch.k_pe), block_table=batch.block_table + 2, **given)
        with pytest.raises(checksame.ChecksameError, match="a page table is"):
            recorder.attention(batch.q, batch.kv_cache, kv_indices=batch.kv_indices, sm_scale=1)
    report = checksame.replay(tmp_path)
    assert report.counts() == {"right": 1, "invalid": 1}
    assert "request 1: page 5 is outside the pool" in report.headline()


def test_ranks_are_joined_and_the_wrong_one_is_found(tmp_path):
    batch, out, _ = call(kv_heads=2, head_dim=64)
    k, v = batch.unpaged()
    given = {"qo_lens": [3, 1], "kv_lens": [40, 16], "sm_scale": 0.125, "layer": 0}
    with checksame.record(tmp_path / "one") as recorder:
        recorder.attention(batch.q, k, v, out, **given)
    out[:, 2:] *= 1.05
    for rank in range(2):
        with checksame.record(tmp_path / "two", rank=rank) as recorder:
            recorder.attention(*(x.chunk(2, dim=1)[rank] for x in (batch.q, k, v, out)), **given)
    first = checksame.diff(tmp_path / "one", tmp_path / "two").first_divergence
    assert (first.name, first.culprit, "1.05" in first.cause) == ("attention.out", "b", True)
