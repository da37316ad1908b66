import pytest
import torch

import checksame
from checksame.dumps.read.producers import read_dump


def where(report):
    first = report.first_divergence
    return first.step, first.layer, first.name


def test_ktransformers(dump, randn, noisy):
    a, b = {}, {}
    for step in range(12):
        for name in ("attn_output", "q_nope", "q_pe"):
            file = f"layer_1_forward_{step}_{name}.pt"
            a[file] = randn(1, 16, 64, seed=step)
            b[file] = noisy(a[file], 0.3 if step in (2, 10) and name == "attn_output" else 0.003)[None]
    report = checksame.diff(dump(a), dump(b))
    assert where(report) == (2, 1, "attn_output")
    assert [item.key.name for item in report.first_divergence.inputs] == ["q_nope", "q_pe"]
    assert report.first_divergence.inputs_agreed
    assert "axes of size 1 dropped" in str(report)


def test_dumper_orders_by_index_and_pairs_by_occurrence(dump, randn, sglang_file):
    def run(first_index, wrong):
        files = {}
        for at, name in enumerate(["z", "x", "z", "a"]):
            value = randn(2, 8, seed=at + 10 * (at in wrong))
            files |= sglang_file(value, step=0, rank=0, dump_index=first_index + at, name=name, layer_id=3)
        return dump(files)

    assert checksame.diff(run(8, ()), run(98, ())).ok
    key = checksame.diff(run(8, ()), run(98, (2, 3))).first_divergence.comparison.key
    assert (key.name, key.occurrence) == ("z", 1)


def test_the_older_dumper_counts_from_one(dump, randn, sglang_file):
    old = dump(
        {f"forward_pass_id={s + 1}___rank=0___name=x___dump_index={s}.pt": randn(8, seed=s) for s in (0, 1)}
    )
    new = {}
    for step in (0, 1):
        new |= sglang_file(randn(8, seed=step), name="x", step=step, rank=0, recompute_status="disabled")
    assert len(checksame.assert_same(old, dump(new)).comparisons) == 2


def test_forward_hook_gives_the_top_output_to_its_own_pass(dump, randn):
    def run(pid, wrong):
        files, late = {}, {}
        for step in range(3):
            paths = [
                "model.embed_tokens",
                "model.layers.2.z",
                "model.layers.2.a",
                "model.layers.10.a",
                "model",
            ]
            values = {path: randn(2, 8, seed=(step, path) in wrong) for path in paths}
            top = {"model": values.pop("model"), "logits_processor": randn(1, 8)}
            values["model.forward_batch_info.input_ids"] = torch.tensor([1, 2])
            files[f"TP0_PP0_Rank0_pid{pid}/Pass{step:05d}.pt"], late = {**late, **values}, top
        return dump(files)

    clean = run(11, ())
    order = [
        item.key.name for item in checksame.assert_same(clean, run(22, ())).comparisons if item.key.step == 1
    ]
    assert [name.removeprefix("model.") for name in order] == [
        *("forward_batch_info.input_ids", "embed_tokens", "layers.2.z", "layers.2.a", "layers.10.a"),
        *("model", "logits_processor"),
    ]
    assert where(checksame.diff(clean, run(22, {(1, "model"), (2, "model.embed_tokens")}))) == (
        1,
        None,
        "model",
    )


@pytest.fixture
def flashinfer_log(dump, randn):
    """A wrapper with an HND cache: one request of 6 tokens, whose 2 queries are padded to 3."""

    def write(pid, pages, keyword=False, spoil=lambda cache, result: None):
        cache, result = torch.full((4, 2, 3, 4, 8), torch.nan).bfloat16(), randn(3, 3, 8)
        for token in range(6):
            cache[pages[token // 4], :, :, token % 4] = randn(2, 3, 8, seed=token)
        result[2] = pid
        spoil(cache, result)
        table = [[0, 2], [0, 2], [*pages, pid], [2]]
        calls = [
            ("__init__", {"arg_2": "HND"}, {"arg_1": torch.full((9,), pid)}, None),
            (
                "plan",
                {"kwarg_causal": keyword},
                {f"arg_{1 + n}": torch.tensor(v) for n, v in enumerate(table)},
                None,
            ),
            (
                "run",
                {},
                {"kwarg_q" if keyword else "arg_1": randn(3, 3, 8), "arg_2": cache},
                {"result": result},
            ),
        ]
        files = {"session.jsonl": {}}
        for at, (method, plain, inputs, outputs) in enumerate(calls):
            folder = (
                f"20260101_0101{pid}_00{at}_pid{pid}_BatchPrefillWithPagedKVCacheWrapper.{method}_call0001"
            )
            files[f"{folder}/metadata.jsonl"] = {"input_metadata": plain, "self_id": pid}
            files[f"{folder}/inputs.{'safetensors' if keyword else 'pt'}"] = inputs
            files |= {f"{folder}/outputs.pt": outputs} if outputs else {}
        return dump(files)

    return write


def test_flashinfer_ignores_placement_workspace_and_padding(flashinfer_log):
    report = checksame.assert_same(
        flashinfer_log(11, [0, 1]), flashinfer_log(22, [3, 0], keyword=True), exact=True
    )
    assert "causal=False in A and True in B" in str(report)
    assert "unused cache slots hold NaN or infinity (10 in A, 10 in B)" in str(report)


def test_flashinfer_faults(flashinfer_log):
    a = flashinfer_log(11, [0, 1])
    first = checksame.diff(
        a, flashinfer_log(22, [3, 0], spoil=lambda _, out: out[1, 2].neg_())
    ).first_divergence
    assert (first.name.split(".", 1)[1], first.inputs_agreed) == ("run_call0001.result", True)
    first = checksame.diff(
        a, flashinfer_log(22, [3, 0], spoil=lambda kv, _: kv[0, 1, 2, 1].neg_())
    ).first_divergence
    assert first.inputs_agreed is False
    assert first.comparison.details.cache["b"] == {"request": 0, "token": 5, "page": 0, "slot": 1}


def test_flashinfer_runs_know_their_plan(flashinfer_log):
    constructor, plan, run = read_dump(str(flashinfer_log(11, [0, 1]))).calls
    assert (run.plan, run.constructor) == (plan, constructor)
    assert list(run.tensors) == ["q", "paged_kv_cache", "result"]
