"""Each test makes a mistake that one of the flows invites, mostly in a copy of our own adapter."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import checksame
import checksame_kernels as ck
from checksame.backends.adapters.flashinfer.contracts import contract_of
from checksame.backends.adapters.own_kernels import OwnKernels, page_table
from checksame.backends.adapters.routed import Routed
from checksame.backends.adapters.triton_decode import TritonDecode
from checksame.basics.tensors import offsets
from checksame.cli.main import app
from checksame.page_tables import Capacity, CapacityError, PageTable, PageTableError, validate
from checksame.problem import Batch, Case, Request
from checksame.serving import MetadataBuffers

MLA = Case((Request(1, 70), Request(1, 9)), kind="mla", q_heads=16, dtype="bf16", page_size=64)


def planning(change):
    """Our kernels, planned with a batch that `change` has spoilt."""

    class Mistaken(OwnKernels):
        def plan(self, batch):
            spoilt = copy.copy(batch)
            change(spoilt)
            super().plan(spoilt)

    return Mistaken


def believing(lengths_of):
    """Our kernels, told other KV lengths."""

    def change(batch):
        host, lengths = batch.host, lengths_of(batch).tolist()
        table = PageTable.from_block_table(batch.block_table, lengths, batch.case.qo_lens, batch.page_size)
        names = ("kv_indptr", "kv_indices", "kv_last_page_len")
        batch.host = replace(host, **{name: getattr(table, name).numpy() for name in names})

    return planning(change)


# prefill-parity


def test_a_last_page_length_of_len_modulo_page_size(caught):
    def lengths(batch):
        return (batch.kv_indptr.diff() - 1) * batch.page_size + batch.kv_lens % batch.page_size

    assert "of request 2; " in caught(believing(lengths), "pages/decode-edges")
    table = PageTable.from_block_table(torch.tensor([[0, 1], [2, 3]]), [17, 32], [1, 1], 16)
    with pytest.raises(PageTableError, match="request 1 has a last page length of 0"):
        validate(replace(table, kv_last_page_len=table.kv_lens() % 16))


def test_lengths_kept_in_fp16(caught):
    assert caught(believing(lambda batch: batch.kv_lens.half().int()), "pages/length-2049").startswith(
        "output"
    )
    with pytest.raises(PageTableError, match="fp16 turns 2049 into 2048"):
        MetadataBuffers(Capacity(1, 1, 200), "cpu").fill(
            torch.arange(200)[None], torch.tensor([2048.0]).half(), [1], 16
        )


# mla


@pytest.mark.parametrize(("b_lacks_a_file", "words"), [(True, []), (False, ["--slice", "1:1"])])
def test_a_missing_file_or_an_empty_slice_does_not_pass(tmp_path, b_lacks_a_file, words):
    for side in "ab":
        (tmp_path / side).mkdir()
        for layer in range(2):
            torch.save(torch.ones(2, 4, 8), tmp_path / side / f"layer_{layer}_forward_1_attn_output.pt")
    command = ["diff", str(tmp_path / "a"), str(tmp_path / "b")]
    assert CliRunner().invoke(app, command).exit_code == 0
    if b_lacks_a_file:
        (tmp_path / "b" / "layer_1_forward_1_attn_output.pt").unlink()
    result = CliRunner().invoke(app, [*command, *words])
    assert result.exit_code != 0
    assert ("layer_1" if b_lacks_a_file else "is empty") in result.output


def test_the_uninitialised_tail_of_kv_indices():
    batch, mla = Batch(MLA), ck.MlaAttention("cpu")

    def run(table):
        mla.plan(table, heads=16, dtype=batch.dtype, sm_scale=batch.sm_scale)
        return mla.run(batch.q_nope, batch.q_pe, batch.ckv, batch.k_pe)[0]

    exact = page_table(batch)
    tail = replace(exact, kv_indices=torch.cat([exact.kv_indices, torch.tensor([77777, -5]).int()]))
    assert torch.equal(run(tail), run(exact))
    with pytest.raises(PageTableError, match=r"request 1: kv_indices\[3\] = 77777 is outside the pool"):
        run(replace(tail, kv_indptr=torch.tensor([0, 2, 4]).int()))


@pytest.mark.parametrize(("width", "case"), [(576, "mla/wrappers"), (192, "mla/yarn-scale")])
def test_a_scale_that_is_not_the_models(caught, width, case):
    assert caught(planning(lambda batch: setattr(batch, "sm_scale", width**-0.5)), case).startswith("output")


def test_lse_bases_mixed(caught):
    class BaseTwo(OwnKernels):
        def run(self, batch):
            out, lse = super().run(batch)
            return out, lse / math.log(2)

    assert "it is right in base 2" in caught(BaseTwo, "mla/yarn-scale")


def test_a_graph_that_keeps_the_batch_size_of_its_capture(caught):
    class Frozen(OwnKernels):
        def capture(self, batch, capacity):
            self.live = len(batch.kv_lens)
            return super().capture(batch, capacity)

        def plan(self, batch):
            batch, host = copy.copy(batch), batch.host
            batch.host = replace(host, qo_indptr=np.minimum(host.qo_indptr, host.qo_indptr[self.live]))
            super().plan(batch)

    message = caught(Frozen, "decode-as-prefill/graph")
    assert "in step 2, a replay" in message
    assert "of request 2" in message


def test_a_graph_that_outgrows_its_page_buffer_in_silence(caught):
    class Truncates(OwnKernels):
        def capture(self, batch, capacity):
            replay = super().capture(batch, capacity)

            def clipped(later):
                later, host = copy.copy(later), later.host
                entries = np.minimum(np.arange(len(host.kv_indices)), capacity.pages - 1)
                later.host = replace(host, kv_indices=host.kv_indices[entries])
                return replay(later)

            return clipped

    assert "capacity: the graph did not refuse to grow from 2 to 13 pages" in caught(
        Truncates, "mla/wrappers"
    )


# pointer-pages


def test_an_unsupported_combination_that_only_returns_false(caught):
    @checksame.backend(pointers=True, rope=True, hnd=True)
    def dispatch(batch):
        return False

    assert "the output is bool, not a tensor" in caught(dispatch, "pointer-pages/fp16")
    with pytest.raises(ValueError, match=r"\(96, 96\)"):
        ck.PagedAttention("cpu").plan(
            page_table(Batch(MLA)), q_heads=8, kv_heads=2, qk_dim=96, dtype=torch.half
        )


def test_a_failed_launch_that_prints_and_reports_success(caught):
    class Shrugs(OwnKernels):
        def run(self, batch, out):
            print("launch failed")
            return out

    class AppendShrugs(OwnKernels):
        def append(self, batch):
            print("launch failed")

    assert "of them NaN" in caught(Shrugs, "pointer-pages/fp16")
    assert "stage append, in the first step: K in the cache" in caught(AppendShrugs, "pointer-pages/fp16")


def test_an_append_that_also_writes_another_layer(caught):
    class Spills(OwnKernels):
        def append(self, batch):
            super().append(batch)
            if batch.max_qo_len == 1:
                first = copy.copy(batch)
                first.layer = 0
                super().append(first)

    message = caught(Spills, "pointer-pages/fp16")
    assert "stage append, in decode step 1" in message
    assert "in layer 0 of page" in message


# serving-step


def test_the_decode_kernel_for_a_request_with_several_queries(caught):
    class ByGroupAlone(OwnKernels):
        def plan(self, batch):
            batch = copy.copy(batch)
            if batch.case.group <= 5:  # a decode kernel takes row i for request i
                batch.host = replace(batch.host, qo_indptr=offsets([1] * len(batch.kv_lens)))
            super().plan(batch)

    assert "q has 24 tokens, but the plan has 3" in caught(ByGroupAlone, "serving-step/group-4")


def test_group_5_goes_on_to_a_kernel_that_serves_it(outcome):
    class WithFlashinfersLimits(Routed):
        def __init__(self, device):
            super().__init__(device)
            self._members["flashinfer-decode"] = decode = TritonDecode(device)
            decode.contract = replace(decode.contract, groups=contract_of("decode").groups)

    def decode_route(name):
        result = outcome(WithFlashinfersLimits, name)
        assert result.outcome == "pass"
        return result.measures["serving"].notes[-1]

    assert decode_route("serving-step/group-4") == "decode by flashinfer-decode"
    assert "flashinfer-decode does not declare groups of 5" in decode_route("serving-step/group-5")


def test_buffers_whose_page_capacity_was_never_compared(caught):
    class Reuses(OwnKernels):
        buffers = None

        def step_metadata(self, batch):
            if self.buffers is None:
                self.buffers = MetadataBuffers(Capacity(3, 24, pages=len(batch.kv_indices)), "cpu")
            return self.buffers.fill(batch.block_table, batch.cached_lens, batch.new_lens, batch.page_size)

    message = caught(Reuses, "serving-step/group-4")
    assert "stage metadata, in decode step 1" in message
    assert f"{CapacityError.__name__}: the step has 7 pages; the buffers hold 6" in message


def test_a_stale_plan(caught):
    class PlansDecodeOnce(OwnKernels):
        shape = None

        def plan(self, batch):
            if batch.max_qo_len > 1 or batch.case.qo_lens != self.shape:
                self.shape = batch.case.qo_lens
                super().plan(batch)

    assert "stage attend, in decode step 2" in caught(PlansDecodeOnce, "serving-step/group-4")
