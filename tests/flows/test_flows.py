"""The five flows, as a user runs them."""

import json

import pytest
from typer.testing import CliRunner

from checksame.cli.main import app

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# What our kernels must have gone through, beside the output and the LSE.
STEPS = {
    "prefill-parity": {"append", "plan-reuse"},
    "mla": {"append", "twins", "graph", "devices", "capacity"},
    "pointer-pages": {"serving"},
    "decode-as-prefill": {"graph"},
    "serving-step": {"serving"},
}


@pytest.fixture
def check(tmp_path):
    def run(*words):
        path = tmp_path / "report.json"
        result = CliRunner().invoke(app, ["check", "--in-process", *words, "--json", str(path)])
        assert result.exit_code == 0, result.output
        return result.output, json.loads(path.read_text())

    return run


def results_of(report, backend):
    return [result for case in report["cases"] for result in case["results"] if result["backend"] == backend]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flow", STEPS)
def test_a_flow_passes_with_all_its_steps(check, flow, device):
    """On a GPU, for every peer that is installed too."""
    backends = ["-b", "checksame"] if device == "cpu" else []
    _, report = check(flow, "--device", device, *backends)
    ours = results_of(report, "checksame")
    assert [result["outcome"] for result in ours] == ["pass"] * len(report["cases"])
    assert {name for result in ours for name in result["checks"]} >= {"output", "lse", *STEPS[flow]}


def test_steps_that_need_a_gpu_say_so(check):
    text, _ = check("pages/graph", "mla/wrappers", "--device", "cpu", "-b", "checksame")
    assert "emulated graph; a CUDA graph needs a GPU" in text
    assert "the rest needs several GPUs" in text
    assert "the graph survives growing from 2 to 13 pages" in text


def test_decode_takes_every_route_and_other_cases_only_the_default_ones(check):
    _, report = check("decode-as-prefill/fp8-under-fp16", "pages/size-1", "--device", "cpu")
    routes, plain = ({result["backend"] for result in case["results"]} for case in report["cases"])
    assert routes - plain == {"checksame-sm80", "checksame-sm90", "checksame-invariant"}
    pairs = {frozenset((pair["a"], pair["b"])) for pair in report["cases"][0]["differences"]}
    assert {"checksame-invariant", "triton"} in pairs


def test_a_users_file_varies_the_serving_step(check, tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(
        "kv_heads = 2\npage_size = 2\nrequests = [[3, 3], [0, 5], { queries = 2, keys = 6, prefix = 3 }]\n"
        'serving = { decode_steps = 2, bias = true, rope = { interleaved = true, dim = 32 }, off = "Triton" }'
    )
    _, report = check(str(path), "--device", "cpu", "-b", "checksame")
    assert results_of(report, "checksame")[0]["checks"]["serving"]["share"] > 0
    assert report["cases"][0]["case"]["serving"]["off"] == ["triton"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("serving = { decode_step = 2 }", "did you mean 'decode_steps'"),
        ("serving = { decode_steps = -1 }", "decode_steps must be 0 to"),
        ("serving = { off = ['cudnn'] }", "off may name"),
        ("serving = { rope = { dim = 130 } }", "rope dim 130"),
        ("rope = true\nserving = { rope = true }", "either fused or in place"),
        ("kind = 'mla'\nserving = { bias = true }", "no bias and no RoPE"),
        ("also_on = 'routd'", "did you mean 'routed'"),
    ],
)
def test_a_mistake_in_a_flows_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(f"requests = [[1, 2]]\n{text}")
    result = CliRunner().invoke(app, ["check", str(tmp_path), "--device", "cpu", "--in-process"])
    assert result.exit_code == 2
    assert message in result.output
