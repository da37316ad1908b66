"""The recorder: what to keep, under which step, layer and name."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from checksame.attention.building import require_known
from checksame.attention.stored import named_rows, with_one_scale
from checksame.dumps.compare.results import DiffResult
from checksame.dumps.entries import Key
from checksame.dumps.options import Options, PathLike
from checksame.errors import ChecksameError
from checksame.recording import hooks
from checksame.recording.arguments import split_arguments
from checksame.recording.calls import Part, live_inputs, live_unpacked
from checksame.recording.follow import Follower
from checksame.recording.writer import Writer, byte_count

Result = Callable[..., None]
_GRAPHS = "hooks and recorder calls do not fire in a CUDA-graph replay: run eagerly to record those steps"
_INPUTS = ("q", "k", "v", "q_nope", "q_pe", "ckv", "k_pe")
_open: list["Recorder"] = []


def current_recorder() -> "Recorder | None":
    """Return the innermost open recorder, or None. For code deep inside an engine."""
    return _open[-1] if _open else None


class Recorder:
    """Writes a dump in a `with` block, copying each value at once. docs/recording.md has the arguments."""

    def __init__(
        self,
        folder: PathLike,
        model: nn.Module | None = None,
        *,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        layers: str | int | Iterable[int] | None = None,
        steps: str | int | Iterable[int] | None = None,
        inputs: bool = False,
        max_bytes: int | float | str | None = "16 GB",
        rank: int | None = None,
        overwrite: bool = False,
        follow: DiffResult | None = None,
    ) -> None:
        self.folder, self._model, self._inputs, self._overwrite = Path(folder), model, inputs, overwrite
        self._filter = Options(include=include, exclude=exclude, layers=layers, steps=steps)
        self._max_bytes = None if max_bytes is None else byte_count(max_bytes)
        self._rank, self._world_size = _rank_and_world(rank)
        self._follower = None if follow is None else Follower(follow, self._rank)
        if follow is not None and model is None:
            raise ChecksameError("follow needs the model, whose modules it feeds")
        if follow is not None and self.folder.resolve() in (
            Path(dump.root).resolve() for dump in (follow.a, follow.b)
        ):
            raise ChecksameError(f"follow reads {self.folder}: record into another folder")
        self._stack, self._calls = ExitStack(), count()
        self._writer: Writer | None = None
        self.step = 0
        self._forwards = 0
        self._by_hand = False

    def __enter__(self) -> "Recorder":
        if self._model is not None and not isinstance(self._model, nn.Module):
            raise ChecksameError(f"the model is a {type(self._model).__name__}, not a torch.nn.Module")
        folder = self.folder if self._rank is None else self.folder / f"rank{self._rank}"
        header = {"rank": self._rank, "world_size": self._world_size, "torch": str(torch.__version__)}
        header |= {"followed": True} if self._follower else {}
        writer = self._writer = Writer(folder, header, self._max_bytes, self._overwrite)
        with ExitStack() as stack:
            stack.enter_context(_graph_replays_noted(writer))
            if self._model is not None:
                hooks.attach(self._model, self._keep, self._begin_forward, self._inputs, stack)
            self._stack = stack.pop_all()
        _open.append(self)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        assert self._writer is not None
        _open.remove(self)
        self._stack.close()
        try:
            if error is None and not self._writer.files and not self._writer.stopped:
                self._writer.note(f"nothing was recorded: check the filters; {_GRAPHS}")
            if error is None and self._follower and not self._follower.replaced:
                self._writer.note("nothing was followed: the diff's first side is no recording of this model")
        finally:
            self._writer.close(finished=error is None)

    def next_step(self, step: int | None = None) -> None:
        """Advance to the next step, or to `step`. From then on, forward passes do not advance the step."""
        self.step, self._by_hand = self.step + 1 if step is None else int(step), True

    def _begin_forward(self) -> None:
        if not self._by_hand and not _capturing():
            self.step, self._forwards = self._forwards, self._forwards + 1

    def _keep(self, name: str, value: Tensor, layer: int | None, of_model: bool) -> Tensor:
        self.tensor(name, value, layer)
        return (
            self._follower.value_for(Key(self.step, layer, name), value, of_model)
            if self._follower
            else value
        )

    def tensor(self, name: str, value: Any, layer: int | None = None, *, dims: str | None = None) -> None:
        """Record one tensor.

        `dims` says how ranks share it, as in SGLang: "t h[tp] d", or "t h[tp:partial]" for a sum.
        """
        if (writer := self._writer_for(name, layer)) is not None:
            record = {**self._place(name, layer), **({"dims": dims} if dims else {})}
            writer.write({".": torch.as_tensor(value)}, record)

    def attention(
        self,
        q: Part,
        k: Part,
        v: Tensor | None = None,
        out: Tensor | None = None,
        *,
        sm_scale: float,
        causal: bool = True,
        layer: int | None = None,
        name: str = "attention",
        layout: str = "NHD",
        lse: Tensor | None = None,
        lse_base: str | int = "e",
        lse_sinks: bool = True,
        whole_cache: bool = False,
        qo_indptr: Any = None,
        qo_lens: Any = None,
        kv_indptr: Any = None,
        kv_indices: Any = None,
        kv_last_page_len: Any = None,
        kv_lens: Any = None,
        block_table: Any = None,
        k_scales: Tensor | None = None,
        v_scales: Tensor | None = None,
        **features: Any,
    ) -> Result:
        """Records a call's inputs, and returns `result(out, lse=None)` for a call that has yet to run.

        `features` are named as a batch's attributes, such as `window_left`, `sinks` or `tree_parents`.
        """
        require_known(features)
        if str(lse_base) not in ("e", "2"):
            raise ChecksameError(f"lse_base is {lse_base!r}; use 'e' or 2")
        # The filters may name a part, such as "attention.out". The inputs are kept or left out together.
        of_inputs = next(filter(None, (self._writer_for(f"{name}.{part}", layer) for part in _INPUTS)), None)
        results = [part for part in ("out", "lse") if self._writer_for(f"{name}.{part}", layer)]
        if (writer := self._writer if of_inputs or results else None) is None:
            return lambda out, lse=None: None
        table = {"qo_indptr": qo_indptr, "qo_lens": qo_lens, "kv_indptr": kv_indptr, "kv_indices": kv_indices}
        table |= {"kv_last_page_len": kv_last_page_len, "kv_lens": kv_lens, "block_table": block_table}
        if (form := features.get("cache_format")) and (
            k if isinstance(k, Tensor) else k[0]
        ).element_size() == 1:
            tensors = live_unpacked(q, k, v, (k_scales, v_scales), form, layout, whole_cache, table)
        else:
            tensors = live_inputs(q, k, v, layout, whole_cache, table)
        settings, arguments = split_arguments(
            {"causal": causal, **(with_one_scale(features) if v is None else features)}
        )
        record = {**self._place(name, layer), "call": next(self._calls), "lse_base": str(lse_base)}
        record |= {} if lse_sinks else {"lse_sinks": False}
        if of_inputs:
            settings = {"sm_scale": float(sm_scale), **settings}
            writer.write(_present(tensors | arguments), {**record, "settings": settings})
        rows, heads = (q if isinstance(q, Tensor) else q[0]).shape[:2]
        live = int(tensors["qo_indptr"][-1])

        def result(out: Tensor, lse: Tensor | None = None) -> None:
            lse = None if lse is None else lse.reshape(rows, heads)[:live]
            given = _present({"out": out.reshape(rows, heads, -1)[:live], "lse": lse})
            if kept := {part: given[part] for part in results if part in given}:
                writer.write(kept, record)

        if out is not None:
            result(out, lse)
        return result

    def topk_attention(
        self,
        q: Tensor,
        cache: Tensor,
        topk_slots: Tensor,
        out: Tensor | None = None,
        *,
        v_dim: int = 512,
        topk_lens: Tensor | None = None,
        extra_cache: Tensor | None = None,
        extra_topk_slots: Tensor | None = None,
        extra_topk_lens: Tensor | None = None,
        **more: Any,
    ) -> Result:
        """Record top-k MLA as one request over the rows that its slots name. `more` goes to `attention`."""
        if self._writer_for(more.get("name", "attention"), more.get("layer")) is None:
            return lambda out, lse=None: None
        pools = {
            "": (cache, topk_slots, topk_lens),
            "extra_": (extra_cache, extra_topk_slots, extra_topk_lens),
        }
        q = q.flatten(0, -3)
        rows, lists = named_rows(len(q), q.shape[-1], pools, more.get("cache_format", ""))
        queries, keys = ((x[..., :v_dim], x[..., v_dim:]) for x in (q, rows))
        return self.attention(queries, keys, None, out, **{**more, **lists, "causal": False})

    def _place(self, name: str, layer: int | None) -> dict[str, Any]:
        return {"step": self.step, "layer": None if layer is None else int(layer), "name": str(name)}

    def _writer_for(self, name: str, layer: int | None) -> Writer | None:
        """Return the writer, or None if the filters leave this tensor out."""
        if self._writer is None:
            raise ChecksameError("a recorder records only inside its `with` block")
        if self._writer.stopped:
            return None
        if _capturing():  # nothing has been computed yet, and a copy to the host would break the capture
            self._writer.note(_GRAPHS)
            return None
        return self._writer if self._filter.selects(Key(self.step, layer, str(name)), "") else None


record = Recorder


@contextmanager
def _graph_replays_noted(writer: Writer) -> Iterator[None]:
    """Warn whenever a CUDA graph is replayed, since no hook fires inside one."""
    graphs: Any = torch.cuda.CUDAGraph
    replay = graphs.replay

    def note_and_replay(*args: Any, **kwargs: Any) -> Any:
        writer.note(_GRAPHS)
        return replay(*args, **kwargs)

    graphs.replay = note_and_replay
    try:
        yield
    finally:
        graphs.replay = replay


def _present(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _rank_and_world(rank: int | None) -> tuple[int | None, int | None]:
    """Return this process's rank and the world size. A process that runs alone has no rank."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        own, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        own, world = (int(os.environ.get(name) or 0) for name in ("RANK", "WORLD_SIZE"))
    return (own if world > 1 else None) if rank is None else rank, world or None
