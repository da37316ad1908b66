import sys

import pytest
import torch

import checksame
from checksame.backends import BuiltIn, Contract, registry
from checksame.backends.registry import choose_device, resolve
from checksame.problem import Case, Request

CPU = torch.device("cpu")
SOURCE = """
import checksame
from checksame.backends import Unavailable
from registry_neighbour import DIMS

@checksame.backend(head_dims=DIMS)
def mine(batch): ...

class Planned:
    def __init__(self, device, version="1"):
        self.version = f"{version} on {device}"
    def run(self, batch): ...

class Absent:
    def __init__(self):
        raise Unavailable("needs a TPU")

number = 3
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder, as the working directory."""
    (tmp_path / "registry_user.py").write_text(SOURCE)
    (tmp_path / "registry_neighbour.py").write_text("DIMS = 256")
    (tmp_path / "broken.py").write_text("\nimport no_such_library")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.parametrize("spec", ["registry_user.py:mine", "registry_user:mine"])
def test_a_function_is_found_by_file_or_module(spec):
    (backend,) = resolve([spec, spec], CPU).backends
    assert (backend.name, backend.contract.dim_pairs) == (spec, [(256, 256)])


def test_an_entry_point_gives_a_name(project):
    info = project / "mine-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[checksame.backends]\nmine = registry_user:Planned\n")
    sys.path.append(str(project))
    assert resolve(["mine"], CPU).backends[0].version == "1 on cpu"


def test_a_family_stands_for_its_variants_and_only_a_named_backend_must_be_available(monkeypatch):
    table = {
        "peer-a": BuiltIn("registry_user:Planned", {"version": "2"}),
        "peer-b": BuiltIn("registry_user:Absent"),
        "extra": BuiltIn("registry_user:mine", default=False),
    }
    monkeypatch.setattr(registry, "BUILT_IN", table)
    for specs in ([], ["peer"]):
        roster = resolve(specs, CPU)
        assert [(backend.name, backend.version) for backend in roster.backends] == [("peer-a", "2 on cpu")]
        assert roster.unavailable == {"peer-b": "needs a TPU"}
    with pytest.raises(checksame.ChecksameError, match="peer-b is unavailable: needs a TPU"):
        resolve(["peer-a", "peer-b"], CPU)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("toch", "did you mean 'torch'"),
        ("registry_user.py", "name the function too"),
        ("registry_user.py:mien", "did you mean 'mine'"),
        ("registry_user.py:number", "neither a function nor a class"),
        ("registry_user.py:Absent", "unavailable: needs a TPU"),
        ("missing.py:f", "missing.py: no such file"),
        ("broken.py:f", r"No module named 'no_such_library' \(broken.py:2\)"),
    ],
)
def test_a_bad_name_is_explained(spec, message):
    with pytest.raises(checksame.ChecksameError, match=message):
        resolve([spec], CPU)


@pytest.mark.parametrize(
    ("name", "message"), [("tpu", "must be cpu, cuda"), ("cuda:99", "no device cuda:99")]
)
def test_a_bad_device_is_explained(name, message):
    with pytest.raises(checksame.ChecksameError, match=message):
        choose_device(name)


def test_declarations_are_checked_and_forgiving():
    assert Contract(dtypes=torch.bfloat16).dtypes == ("bf16",)
    with pytest.raises(checksame.ChecksameError, match="did you mean 'window'"):
        checksame.backend(windows=True)
    with pytest.raises(checksame.ChecksameError, match="not 'fp64'"):
        checksame.backend(dtypes=["fp64"])


@pytest.mark.parametrize(
    ("contract", "fields", "refusal"),
    [
        (Contract(), {"causal": False, "page_size": 7, "q_layout": "fused", "dtype": "bf16"}, None),
        (Contract(), {"kind": "mla"}, "does not declare mla"),
        (Contract(), {"head_dim": 192, "v_head_dim": 128}, "does not declare head dim 192/128"),
        (Contract(), {"requests": (Request(5, 4),)}, "does not declare more_queries_than_keys"),
        (Contract(page_multiple=32), {}, "does not declare page size 16"),
        (Contract(groups=[2]), {}, "does not declare groups of 1"),
        (Contract(strided=False), {"pools": 1}, "does not declare strided"),
        (Contract(declines=lambda case: f"not {case.q_heads} heads"), {}, "not 8 heads"),
    ],
)
def test_a_contract_says_what_it_lacks(contract, fields, refusal):
    assert contract.refusal(Case(**{"requests": (Request(2, 5),)} | fields)) == refusal
