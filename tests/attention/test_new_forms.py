"""Users' kernels with masks, ALiBi and mods of their own: right ones pass, and faulty ones are found."""

import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import checksame
from checksame.assertions import WrongAttention
from checksame.attention import OPTIONAL
from checksame.attention.description import UNUSED_ARGUMENTS
from checksame.backends.adapters.own_kernels import page_table
from checksame.cli.main import app
from checksame.fuzz import Budget, Campaign
from checksame.problem import Batch, Case, CaseError, Request
from checksame.problem.case_file import read_cases
from checksame.problem.examples import example_case
from checksame.recording.masks import features_of
from checksame.running.runner import Runner

PLAIN = Path(__file__).with_name("plain_kernel.py")
plain = SimpleNamespace(**runpy.run_path(str(PLAIN)))
BUILT_IN = [kind for kind in OPTIONAL if kind.name in plain.FLAGS]


def campaign(kernel, examples, seed=0):
    with Runner([kernel], "cpu", known=[], strict=True) as runner:
        return Campaign(runner, Budget(examples=examples, findings=1), seed).run()


def test_a_right_kernel_passes_with_every_form():
    summary = campaign(plain.right, 150)
    assert not summary.groups
    assert all(summary.features[name] for name in plain.FLAGS)


def changed(batch, **changes):
    return SimpleNamespace(**{**vars(batch), **changes})


def span_ends_early(batch, i):
    spans = None if batch.spans is None else batch.spans - torch.tensor([0, 1])
    return plain.seen_keys(changed(batch, spans=spans), i)


def tree_of_32_nodes(batch, i):
    deep = batch.case.qo_lens[i] > 32
    return plain.seen_keys(changed(batch, tree_parents=None) if deep else batch, i)


def right_side_needs_a_left(batch, i):
    return plain.seen_keys(changed(batch, window_right=-1) if batch.window_left < 0 else batch, i)


def chunks_of_whole_pages(batch, i):
    return plain.seen_keys(
        changed(batch, chunk_size=-(-batch.chunk_size // batch.page_size) * batch.page_size), i
    )


def custom_mask_stays_causal(batch, i):
    seen = plain.seen_keys(batch, i)
    return seen if batch.custom_mask is None else seen.tril(seen.shape[1] - seen.shape[0])


@pytest.mark.parametrize(
    ("flag", "mask", "most_keys", "said"),
    [
        ("spans", span_ends_early, 3, "leaves out the last token of each span"),
        ("tree", tree_of_32_nodes, 40, "ignores the tree"),
        ("window_right", right_side_needs_a_left, 3, "ignores window_right"),
        ("chunked", chunks_of_whole_pages, 3, "chunk_size"),
        ("custom_mask", custom_mask_stays_causal, 3, "causal mask that was not asked for"),
    ],
)
def test_a_faulty_mask_is_found_shrunk_and_explained(flag, mask, most_keys, said):
    kernel = checksame.backend(window=True, **{flag: True})(lambda batch: plain.attention(batch, mask))
    (group,) = campaign(kernel, 200).groups
    case = group.finding.case
    assert flag in case.features
    assert len(case.requests) == 1
    assert case.total_keys <= most_keys
    assert said in group.finding.message


def every_other(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx) % 2 == 0


def squashed(score, b, h, q_idx, kv_idx):
    return 20 * torch.tanh(score / 20) + 0.01 * (h + 1) * (kv_idx - q_idx)


def with_mods(q_offset=0):
    def mask(batch, i):
        m, n = batch.case.qo_lens[i], batch.case.kv_lens[i]
        return plain.seen_keys(batch, i) & every_other(
            i, 0, torch.arange(n - m, n)[:, None] + q_offset, torch.arange(n)
        )

    return plain.declared(mask_mod=every_other, score_mod=squashed)(
        lambda b: plain.attention(b, mask, squashed)
    )


def test_a_backends_mods_apply_to_every_case():
    assert not campaign(with_mods(), 80).groups
    (group,) = campaign(with_mods(q_offset=1), 80).groups
    assert (group.finding.case.mask_mod, group.finding.case.score_mod) == ("every_other", "squashed")


def test_a_head_that_sees_no_key_follows_the_contract():
    def odd_heads(b, h, q_idx, kv_idx):
        return (h % 2 == 1) & (kv_idx >= 0)

    def kernel(batch):
        return plain.attention(batch)[0].index_fill(1, torch.tensor([0, 2]), torch.nan)

    case = Case((Request(2, 5),), q_heads=4)
    checksame.assert_backend(
        checksame.backend(mask_mod=odd_heads, empty_out=None)(kernel), case, device="cpu"
    )
    with pytest.raises(WrongAttention):
        checksame.assert_backend(checksame.backend(mask_mod=odd_heads)(kernel), case, device="cpu")


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments), "--device", "cpu"])


def backend_file(folder, declaration, body="plain['attention'](batch)"):
    text = f"import runpy, torch, checksame\nplain = runpy.run_path({str(PLAIN)!r})\n"
    text += f"@checksame.backend({declaration})\ndef k(batch): return {body}\n"
    (folder / "mine.py").write_text(text)
    return f"{folder / 'mine.py'}:k"


def test_a_saved_case_names_the_mod_and_fails_again(tmp_path):
    backend = backend_file(tmp_path, "mask_mod=lambda b, h, q, k: q - k < 2")
    arguments = ["-b", backend, "--device", "cpu", "--save", tmp_path, "--html", tmp_path / "a.html"]
    fuzzed = CliRunner().invoke(
        app, ["fuzz", "--examples", "30", "--max-findings", "1", *map(str, arguments)]
    )
    assert fuzzed.exit_code == 1, fuzzed.output
    assert "ignores its mask_mod" in fuzzed.output
    (saved,) = tmp_path.glob("*.toml")
    assert read_cases(saved)[0].mask_mod == "<lambda>"
    assert check(saved, "-b", backend).exit_code == 1
    assert check(saved, "-b", "torch").exit_code == 2


@pytest.mark.parametrize(
    ("declaration", "said"),
    [
        ("mask_mod=lambda b, h, q, k: 1 / 0", "mask_mod <lambda> raised ZeroDivisionError"),
        ("mask_mod=lambda b, h, q, k: q >= k and k > 0", "raised RuntimeError"),
        ("mask_mod=lambda q, k: q >= k", "raised TypeError"),
        ("mask_mod=lambda b, h, q, k: torch.ones(3, 7, dtype=torch.bool)", "returned the shape [3, 7]"),
        ("mask_mod=lambda b, h, q, k: q - k", "not booleans"),
        ("mask_mod=lambda b, h, q, k: None", "not a tensor"),
        ("mask_mod=3", "must be a function"),
        ("score_mod=lambda s, b, h, q, k: s.sum(-1)", "returned the shape"),
        ("score_mod=lambda s, b, h, q, k: s.sqrt()", "returned NaN"),
    ],
)
def test_a_bad_mod_gets_one_line_and_status_2(tmp_path, declaration, said):
    result = check("pages/size-7", "-b", backend_file(tmp_path, declaration), "--in-process")
    assert result.exit_code == 2
    assert said in result.output.splitlines()[-1]
    assert "Traceback" not in result.output


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"tree": [[-1, 2, 0], [-1]]}, "query 1 of request 0 has the parent 2"),
        ({"tree": [[-1, 1, 0], [-1]]}, "query 1 of request 0 has the parent 1"),
        ({"tree": [[-1, 0], [-1]]}, "2 parents for request 0, which has 3 queries"),
        ({"tree": [[-1, 0, 0]]}, "tree lists 1 requests; the call has 2"),
        ({"tree": "binary"}, "tree must be"),
        ({"tree": True, "causal": False}, "tree needs causal = true"),
        ({"tree": True, "spans": True}, "cannot have both spans and tree"),
        ({"spans": [[[2, 9]], []]}, r"\[2, 9\] lies outside request 0, which has 9 keys"),
        ({"spans": [[-1, 3]]}, "lies outside request 0"),
        ({"spans": [[1, 2, 3]]}, "spans must be"),
        ({"clamp_spans": True}, "clamp_spans needs spans"),
        ({"window_right": 2}, "window_right needs causal = false"),
        ({"chunk_size": -4}, "chunk_size must be"),
        ({"custom_mask": [["1" * 9] * 3, ["1" * 5]]}, "needs causal = false"),
        ({"custom_mask": [["1" * 9] * 3, ["1x111"]], "causal": False}, "must be 1 rows of 5 digits"),
        ({"custom_mask": "randm"}, "random"),
        ({"alibi": [0.5]}, "1 slopes for 8 query heads"),
        ({"alibi": [float("nan")] * 8}, "alibi slopes must lie"),
        ({"top_k": 4}, "top_k"),
    ],
)
def test_a_bad_mask_is_refused(keys, said):
    with pytest.raises(CaseError, match=said):
        Case((Request(3, 9), Request(1, 5)), **keys)


def test_one_list_may_serve_all_requests_or_all_tokens():
    requests = (Request(2, 9), Request(2, 5))
    assert Batch(Case(requests, tree=[-1, -1])).tree_parents.tolist() == [-1, -1, -1, -1]
    assert Batch(Case(requests, tree=[-1, -1, -1, 0])).tree_parents.tolist() == [-1, -1, -1, 0]
    assert Batch(Case(requests, spans=[[1, 4]])).spans.tolist() == [[[1, 4]], [[1, 4]]]


def arguments_of(batch):
    return {name: getattr(batch, name) for name in UNUSED_ARGUMENTS}


@pytest.mark.parametrize("kind", BUILT_IN, ids=lambda kind: kind.name)
def test_the_assertion_on_bare_tensors_takes_it(kind):
    batch = Batch(case := example_case(kind))
    inputs = (batch.q, batch.k_cache, batch.v_cache, page_table(batch))
    checksame.assert_paged_attention(plain.attention(batch), *inputs, **arguments_of(batch))
    ignoring = plain.attention(Batch(replace(case, **kind.off())))
    with pytest.raises(WrongAttention, match=f"ignores {kind.title}"):
        checksame.assert_paged_attention(ignoring, *inputs, **arguments_of(batch))
    with pytest.raises(TypeError, match="did you mean 'tree_parents'"):
        checksame.assert_paged_attention(ignoring, *inputs, tree_parent=None)


@pytest.mark.parametrize("kind", BUILT_IN, ids=lambda kind: kind.name)
def test_a_recorded_call_replays_and_becomes_a_case(kind, tmp_path):
    batch = Batch(case := example_case(kind))
    table = {n: getattr(batch, n) for n in ("qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_len")}
    for side, computed in (("right", case), ("wrong", replace(case, **kind.off()))):
        with checksame.record(tmp_path / side) as recorder:
            tensors = (batch.q, batch.k_cache, batch.v_cache, plain.attention(Batch(computed))[0])
            recorder.attention(*tensors, sm_scale=batch.sm_scale, layer=0, **table, **arguments_of(batch))
    assert CliRunner().invoke(app, ["replay", str(tmp_path / "right")]).exit_code == 0
    wrong = CliRunner().invoke(app, ["replay", str(tmp_path / "wrong"), "--save", str(tmp_path / "cut")])
    assert (wrong.exit_code, f"ignores {kind.title}" in wrong.output) == (1, True)
    (cut,) = read_cases(next((tmp_path / "cut").glob("*.toml")))
    assert torch.equal(plain.attention(Batch(cut))[0], plain.attention(batch)[0])


@pytest.mark.parametrize(
    "keys",
    [
        {"causal": False, "window_left": 3, "window_right": 4},
        {"chunk_size": 8},
        {"spans": (((2, 6), (7, 15)),)},
        {"spans": (((2, 15),),), "window_left": 4},
        {"spans": (((2, 15),),), "window_left": 4, "clamp_spans": True},
        {"tree": True},
    ],
)
def test_a_models_dense_mask_is_read_as_the_plainest_feature(keys):
    case = Case((Request(20, 20),), **keys)
    *_, found = features_of(Batch(case).mask(0)[None], causal=True)
    read = Case(case.requests, **found)
    assert torch.equal(Batch(read).mask(0), Batch(case).mask(0))
    assert "custom_mask" in read.features if "tree" in keys else read == case


def test_fp32_is_held_to_fp32_and_tf32_is_lower_precision():
    def in_tf32(batch):
        for x in (batch.q, batch.k_cache, batch.v_cache):
            x.view(torch.int32).bitwise_and_(-(1 << 13))
        return plain.attention(batch)

    case = Case((Request(5, 70),), dtype="fp32")
    assert checksame.assert_attention(plain.attention(Batch(case)), Batch(case), strict=True) < 1
    checksame.assert_attention(in_tf32(Batch(case)), Batch(case), precision="low")
    with pytest.raises(WrongAttention):
        checksame.assert_attention(in_tf32(Batch(case)), Batch(case), strict=True)
    with pytest.raises(WrongAttention):
        checksame.assert_attention(plain.attention(Batch(case))[0] * 1.03, Batch(case), precision="low")
