"""The limits of peers, as read from their sources. Only a GPU run shows that they are complete."""

from dataclasses import replace

import pytest
import torch

from checksame.backends import Unavailable
from checksame.backends.adapters.common import require_gpu
from checksame.backends.adapters.flash_attn.adapter import FlashAttn
from checksame.backends.adapters.flashinfer.contracts import contract_of
from checksame.checks.flows.devices import gpus_like
from checksame.problem import Case, Request
from checksame.problem.named import named_cases

DECODE = Case((Request(1, 40),), q_heads=4, kv_heads=1)


@pytest.mark.parametrize(
    ("kernel", "changes", "last_without", "first_with"),
    [
        ("decode", {"q_heads": 6}, "0.6.17", "0.6.18"),
        ("decode", {"q_heads": 16}, "0.7.0.post1", "0.7.1rc1"),
        ("fa2", {"head_dim": 192, "v_head_dim": 128}, "0.6.17+cu130", "0.6.18"),
    ],
)
def test_each_flashinfer_release_has_its_own_limits(kernel, changes, last_without, first_with):
    case = replace(DECODE, **changes)
    assert contract_of(kernel, "0.5.0").refusal(DECODE) is None
    assert contract_of(kernel, last_without).refusal(case)
    assert contract_of(kernel, first_with).refusal(case) is None


def test_an_older_flashinfer_is_unavailable():
    with pytest.raises(Unavailable, match=r"0\.4\.1 is too old.*0\.5"):
        contract_of("fa2", "0.4.1")


def test_rocm_is_not_taken_for_hopper(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    with pytest.raises(Unavailable, match="ROCm"):
        require_gpu(torch.device("cuda"), hopper=True)


@pytest.mark.parametrize("build", ["vllm-fa2", "standalone", "upstream"])
def test_fa2_takes_an_empty_request_except_in_gqa_decode(build):
    contract = FlashAttn.declare(build)
    case = replace(DECODE, requests=(Request(1, 40), Request(0, 9)), page_size=256)
    assert "needs a query in every request" in contract.refusal(case)
    assert contract.refusal(replace(case, kv_heads=4)) is None
    assert contract.refusal(replace(case, requests=(Request(2, 40), Request(0, 9)))) is None


def test_the_devices_check_keeps_to_the_chosen_model_of_gpu(monkeypatch):
    names = ["T4", "H100", "A100", "H100"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: names[device.index])
    assert [gpu.index for gpu in gpus_like(torch.device("cuda", 3))] == [1, 3]


def test_upstream_flash_attn_has_named_cases_of_each_kind():
    served = [case for case in named_cases() if not FlashAttn.declare("upstream").refusal(case)]
    assert {"prefill", "non_causal", "window", "soft_cap"} <= set().union(*(case.features for case in served))
    assert any("prefill" not in case.features for case in served)
