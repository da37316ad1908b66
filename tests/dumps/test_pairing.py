import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import checksame
from checksame import ChecksameError
from checksame.dumps import names
from checksame.dumps.entries import Key
from checksame.dumps.pair.shapes import common_shape

LAYOUTS = [
    "layer_{layer}_forward_{step}_{name}.pt",
    "iteration_{step}/layer{layer}/{name}.npy",
    "step{step}/blocks-{layer}-{name}.PT",
    "20260102_030405_678_pid4242/{name}_L{layer}_Step{step}.pth",
    "name={name}___layer_id={layer}___step={step}.pt",
]
NAMES = ["input", "q_nope", "attn_output", "mlp_output", "hidden_states"]  # as they run
KEYS = st.tuples(st.integers(0, 12), st.integers(0, 12), st.integers(0, len(NAMES) - 1))


def files(layout, values):
    return {layout.format(step=s, layer=n, name=NAMES[at]): value for (s, n, at), value in values.items()}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(LAYOUTS),
    st.sampled_from(LAYOUTS),
    st.dictionaries(KEYS, st.sampled_from("=xab"), max_size=8),
)
def test_any_two_layouts_pair_in_execution_order(dump, layout_a, layout_b, fates):
    values = {key: torch.full((2,), 10.0**at) for at, key in enumerate(fates)}
    a = {key: value for key, value in values.items() if fates[key] != "b"}
    b = {key: -value if fates[key] == "x" else value for key, value in values.items() if fates[key] != "a"}
    report = checksame.diff(dump(files(layout_a, a)), dump(files(layout_b, b)))
    expected = [(Key(s, n, NAMES[at]), fates[s, n, at]) for s, n, at in sorted(fates)]
    marks = {"identical": "=", "diverged": "x"}
    assert [(c.key, marks[c.status]) for c in report.comparisons] == [e for e in expected if e[1] in "=x"]
    assert {(lost.key, lost.only_in) for lost in report.missing} == {e for e in expected if e[1] in "ab"}
    assert report.ok == (set(fates.values()) == {"="})


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["layer", "step", "rank", "pid", "1767225600", *"hL_.=/ 07é²٣"])).map("".join)
)
def test_any_path_gets_a_key_and_a_place(path):
    name = names.key_of(path).name
    assert name
    assert names.natural("") < names.natural(name)


@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("model.layers.3.mlp_outputs", Key(None, 3, "model.layers.3.mlp_outputs")),
        ("step2/rank1/dump_tensor_data/M.h.4.forward.0", Key(2, 4, "dump_tensor_data/M.h.4.forward.0", 1)),
        ("layernorm_1_bypass2_player3", Key(None, None, "layernorm_1_bypass2_player3")),
        ("layer_7", Key(None, 7, "tensor")),
        ("cafe\u0301 1767225600.25 step 3", Key(3, None, "café")),
    ],
)
def test_keys(path, key):
    assert names.key_of(path) == key


def test_a_layers_parts_sort_as_they_run():
    order = ["input", "input_layernorm", "self_attn.q_proj", "self_attn", "self_attn.o_proj"]
    order += [
        "post_attention_layernorm",
        "mlp_input",
        "mlp.gate_proj",
        "mlp.act_fn",
        "mlp.down_proj",
        "output",
    ]
    assert sorted(sorted(order), key=names.role) == order


def test_strays_and_lone_tensors_of_other_formats(dump):
    x = torch.arange(4.0)
    a = dump({"x.pt": x, "y.npy": x.numpy(), "run.log": b"done", ".DS_Store": b"\0", "._x.pt": b"\0"})
    b = dump({"x.safetensors": {"anything": x}, "y.npz": {"arr_0": x.numpy()}})
    (b / "loop").symlink_to(b)
    assert checksame.assert_same(a, b).counts["identical"] == 2


def test_two_files_pair_whatever_their_names(dump):
    folder = dump({"layer_2_q.pt": torch.ones(3), "other.npy": np.zeros(3)})
    first = checksame.diff(folder / "layer_2_q.pt", folder / "other.npy").first_divergence
    assert (first.layer, first.name) == (2, "q")


def test_pattern_rename_and_offset(dump):
    a = dump({f"{step}-{n}-attn.pt": torch.ones(2) * step for step in range(2) for n in range(2)})
    b = dump({f"t{s}/self_attn@{n}.pt": torch.ones(2) * (s - 2) for s in range(4) for n in range(2)})
    options = {
        "pattern": ["{step}-{layer}-{name}", "t{step}/{name}@{layer}.pt"],
        "rename": {"^attn": "self_attn"},
    }
    report = checksame.assert_same(a, b, step_offset=2, **options)
    assert (len(report.comparisons), report.set_aside.total()) == (4, 4)
    assert checksame.diff(b, a, step_offset=-2, **options).ok
    assert checksame.diff(a, b, **options).verdict == "fail"


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"layers": "1-2"}, 8),
        ({"layers": "0,2-", "steps": 1}, 6),
        ({"layers": range(2), "include": "q*"}, 4),
        ({"layers": "0:1", "exclude": ["q"]}, 2),
        ({"exclude": "layer_3_*"}, 12),
    ],
)
def test_filters(dump, options, count):
    run = {
        f"layer_{n}_step_{s}_{name}.pt": torch.ones(1) for n in range(4) for s in range(2) for name in "qk"
    }
    broken = {**run, "layer_3_step_0_k.pt": b""}
    assert len(checksame.assert_same(dump(run), dump(broken), **options).comparisons) == count


@pytest.mark.parametrize(
    "options",
    [
        {"layers": "x"},
        {"slice": "1:2:0"},
        {"slice": "absent=0"},
        {"rtol": -1},
        {"atol": "absent=1"},
        {"include": "absent"},
        {"exact": True, "rtol": 0.1},
        {"pattern": "{tep}"},
        {"rename": "(=x"},
        {"kv_layout": "DHN"},
        {"precision": "int3"},
        {"baseline": "/no/such/folder"},
        {"page_table": {"kv_indptr": [0]}},
    ],
)
def test_bad_options_are_refused(dump, options):
    folder = dump({"x.pt": torch.ones(2)})
    with pytest.raises(ChecksameError):
        checksame.diff(folder, folder, **options)


@pytest.mark.parametrize(
    ("a", "b", "common"),
    [
        ((1, 1, 4, 8), (1, 4, 8), (1, 4, 8)),
        ((6, 32), (6, 4, 8), (6, 4, 8)),
        ((6, 4, 8), (2, 3, 32), (2, 3, 4, 8)),
        ((4, 8), (8, 4), None),
        ((2, 8, 64), (4, 4, 64), None),
        ((0, 4), (4, 0), None),
    ],
)
def test_common_shape(a, b, common):
    assert common_shape(a, b) == common_shape(b, a) == common


@pytest.mark.parametrize(
    ("shape", "hint"),
    [((64, 6), "transposed"), ((8, 64), "padded along axis 0"), ((6, 32), "B may be one shard of 2")],
)
def test_other_shapes_are_findings_with_a_hint(dump, shape, hint):
    report = checksame.diff(dump({"x.pt": torch.ones(6, 64)}), dump({"x.pt": torch.ones(shape)}))
    assert report.verdict == "fail"
    assert hint in report.first_divergence.comparison.message


def test_slices(dump, randn):
    cache = randn(2, 64, 1, 32)
    other = cache.clone()
    other[1, 62:] = torch.nan
    other[1, 7, 0, 3] += 1
    a, b = dump({"layer_0.pt": cache}), dump({"layer_0.pt": other[None]})
    assert checksame.diff(a, b, slice="1:2,:7", exact=True).ok
    details = checksame.diff(a, b, slice="[1:2, 5:62]", exact=True).first_divergence.comparison.details
    assert (details.element, details.mismatches) == ([1, 7, 0, 3], 1)
    assert checksame.diff(a, b, slice="2:3").verdict == "error"
    assert checksame.diff(a, dump({"layer_0.pt": torch.cat([cache, other])}), slice=":2").ok


def test_never_a_false_pass(dump):
    x = torch.ones(2)
    one, two = dump({"x.pt": x}), dump({"x.pt": x, "y.pt": x})
    assert checksame.diff(one, two).verdict == "fail"
    assert checksame.diff(one, two, allow_missing=True).verdict == "pass"
    for a, b in [({}, {}), ({"x.pt": x}, {"y.pt": x}), ({"x.pt": x[:0]},) * 2, ({"x.pt": "text"},) * 2]:
        assert checksame.diff(dump(a), dump(b), allow_missing=True).verdict == "error"


def test_a_damaged_file_is_named_and_the_rest_compared(dump):
    a = dump({"step_0.pt": {"layer_0": torch.ones(2)}, "step_1.pt": {"layer_0": torch.ones(2)}})
    b = dump({"step_0.pt": (a / "step_0.pt").read_bytes()[:300], "step_1.pt": {"layer_0": torch.zeros(2)}})
    report = checksame.diff(a, b, allow_missing=True)
    assert (report.verdict, report.missing, report.first_divergence.step) == ("error", [], 1)
    assert str(report).startswith("ERROR step_0.pt in B: truncated")


def test_attention_weights_that_one_backend_lacks_are_set_aside(dump, randn):
    out, weights = randn(1, 4, 64), randn(1, 2, 4, 4)

    def diff(a, b, module="self_attn"):
        return checksame.diff(*(dump({"step0.pt": {f"layers.0.{module}": result}}) for result in (a, b)))

    for fused in [(out, None), (out,)]:
        for report in (diff((out, weights), fused), diff(fused, (out, weights))):
            assert (report.verdict, sum(report.set_aside.values())) == ("pass", 1)
    assert not diff((out, weights), (out, -weights)).ok
    assert not diff((out, weights), (out, None), "mlp").ok
    assert not diff((out, out), (out, None)).ok
