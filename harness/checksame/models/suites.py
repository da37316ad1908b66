"""The cases that `check` and `bench` run on a model's layers. All keep the model's heads and options."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from checksame.errors import ChecksameError
from checksame.models.layer import Layer
from checksame.problem import Case, Request
from checksame.spelling import suggestion

_MOST_KEYS_ON_A_CPU = 2**14
_CHECKS = ("poison", "census", "alone", "rerun")
_TIMED = {
    "decode-64x4k": 64 * [(1, 4096)],
    "decode-1x32k": [(1, 32768)],
    "decode-8x512": 8 * [(1, 512)],
    "draft-32x4": 32 * [(4, 4096)],
    "prefill-1x8k": [(8192, 8192)],
    "prefill-16x1k": 16 * [(1024, 1024)],
    "prefill-chunked": 4 * [(512, 8192)],
}


def _case(layer: Layer, name: str, lengths: Iterable[tuple[int, int]], **more: Any) -> Case:
    usual = {"dtype": "bf16", "page_order": "shuffled", "page_size": 64 if layer.is_mla else 16}
    return layer.case((Request(*pair) for pair in lengths), name=name, **{**usual, **more})


def checked_cases(layer: Layer, long: bool) -> Iterator[Case]:
    """Yield the decode, draft and prefill cases that `check` runs for a layer.

    Some have lengths around `layer.reach`, where a window, chunk or top-k starts to hide keys.
    """

    def case(name: str, *lengths: tuple[int, int], **more: Any) -> Case:
        return _case(layer, f"{layer.name}/{name}", lengths, **{"checks": _CHECKS, **more})

    yield case("decode", (1, 1), (1, 64), (1, 301))
    yield case("decode-fp16", (1, 17), (1, 257), dtype="fp16", page_size=256, values="sharp")
    yield case("draft", (4, 4), (4, 66), (4, 130))
    yield case("prefill", (33, 33), (1, 100), (17, 70))
    if not layer.is_mla:
        yield case("decode-fp8-cache", (1, 17), (1, 257), fp8_cache=True, k_scale=0.5, v_scale=2.0)
    reach = layer.reach
    if reach and (long or reach <= _MOST_KEYS_ON_A_CPU):  # with flat scores, each key counts
        yield case(
            "decode-past-the-mask", (1, reach), (1, reach + 1), (1, reach + 70), values="flat", checks=()
        )
        yield case("prefill-past-the-mask", (6, reach + 5), values="flat", checks=("census",))
    if long:
        yield case("decode-long", (1, 32768), (1, 5001), checks=("rerun",))
        yield case("prefill-long", (700, reach + 2000), (300, 300), (1, 900), checks=("rerun",))


def timed_cases(layer: Layer) -> Iterator[Case]:
    for name, lengths in _TIMED.items():
        # Dense MLA prefills in its expanded form.
        decode_only = layer.is_mla and "top_k" not in layer.settings
        if not (decode_only if name.startswith("prefill") else layer.prefill_only):
            yield _case(layer, f"{layer.name}/{name}", lengths)


def chosen(cases: Sequence[Case], words: Sequence[str]) -> list[Case]:
    """Select the cases, named "layer/shape", whose full name, layer or start of shape is among `words`."""

    def names(word: str, case: Case) -> bool:
        layer, _, shape = case.name.partition("/")
        return word in (case.name, layer) or shape.startswith(word)

    for word in words:
        if not any(names(word, case) for case in cases):
            known = dict.fromkeys(part for case in cases for part in case.name.split("/"))
            raise ChecksameError(
                f"--model makes its own cases, and none is named {word!r}{suggestion(word, known)}"
            )
    return [case for case in cases if not words or any(names(word, case) for word in words)]
