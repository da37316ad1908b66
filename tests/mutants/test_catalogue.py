import shutil
from collections import Counter

import pytest

from checksame.errors import ChecksameError
from checksame.mutants.catalogue import mutants
from checksame.mutants.edited import Edit, Edited
from checksame.mutants.faults.features import EveryFeature, WithMods, WithOwnFormat
from checksame.mutants.faults.fp8_products import Fp8Products
from checksame.mutants.faults.gather import Gather
from checksame.mutants.kinds import Kind
from checksame.mutants.model import Model
from checksame_kernels.runtime.build import SOURCES

EDITED = [mutant for mutant in mutants() if issubclass(mutant.kernel, Edited)]


def test_every_kind_has_several():
    every = mutants()
    kinds = Counter(mutant.kind for mutant in every)
    assert len({mutant.name for mutant in every}) == len(every) >= 40
    assert min(kinds[kind] for kind in Kind) >= 3
    assert len(EDITED) >= 10


def test_no_contract_hints_at_a_fault():
    for mutant in mutants():
        assert mutant.original in (Model, Edited, EveryFeature, WithMods, WithOwnFormat, Gather, Fp8Products)
        assert not {"contract", "declare"} & set(vars(mutant.kernel))


@pytest.mark.parametrize("mutant", EDITED, ids=lambda mutant: mutant.name)
def test_every_edit_still_applies(tmp_path, mutant):
    copy = shutil.copytree(SOURCES, tmp_path / "csrc")
    assert mutant.kernel.edits
    for edit in mutant.kernel.edits:
        before = (copy / edit.file).read_text()
        edit.apply(copy)
        assert (copy / edit.file).read_text() != before


@pytest.mark.parametrize("text", ["b", "a a"])
def test_an_edit_needs_exactly_one_place(tmp_path, text):
    (tmp_path / "x.cu").write_text(text)
    with pytest.raises(ChecksameError, match="not in one"):
        Edit("x.cu", "a", "c").apply(tmp_path)


def test_names_and_patterns():
    assert [m.name for m in mutants(["cuda-*"])] == [m.name for m in EDITED]
    with pytest.raises(ChecksameError, match="work-list-full"):
        mutants(["work-list-ful"])
