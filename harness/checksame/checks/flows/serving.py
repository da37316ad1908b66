"""A server's step from block table to output, over a prefill and its decode steps. A fault names its stage.

Each stage is judged on what the stage before it really gave, so that one rounding is not charged to the next.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from checksame.backends import Unsupported
from checksame.backends.kernel import Backend, KernelError
from checksame.basics.tensors import FP8
from checksame.checks.flows import stages
from checksame.checks.flows.sequences import Sequences, StepBatch
from checksame.checks.trial import NotApplicable, Problem, Trial
from checksame.checks.variants import judge_run
from checksame.judge.verdict import Measure
from checksame.page_tables import Capacity
from checksame.problem import Case, Serving
from checksame.serving import MetadataBuffers


def check(trial: Trial) -> Measure:
    case = trial.problem.case
    if any(request.queries > request.keys for request in case.requests):
        raise NotApplicable("a request has more queries than keys")
    for feature in case.attention.features:
        if not feature.in_serving:
            raise NotApplicable(f"the serving flow has no {feature.name}")
    pipeline = _Pipeline(case, trial.backend)
    measures = [Measure(share=0.0, error=0.0)]
    for number in range(1 + pipeline.serving.decode_steps):
        step = f"decode step {number}" if number else "the first step"
        for stage, run in pipeline.stages(number):
            measure = _outcome(run, f"{stage} of {step}").prefixed(f"stage {stage}, in {step}: ")
            if measure.wrong:
                return replace(measure, notes=tuple(pipeline.notes))
            measures.append(measure)
    worst = max(measures, key=lambda measure: measure.severity)
    share = max(measure.share or 0 for measure in measures)
    return replace(worst, share=share, notes=tuple(pipeline.notes))


def _outcome(run: Callable[[], Measure | str | None], where: str) -> Measure:
    try:
        outcome = run()
    except KernelError as error:
        outcome = str(error)
    except Unsupported as error:
        raise NotApplicable(f"at stage {where}: {error}") from error
    return outcome if isinstance(outcome, Measure) else Measure(outcome)


class _Pipeline:
    def __init__(self, case: Case, backend: Backend) -> None:
        self._case, self._backend = case, backend
        self.serving = case.serving or Serving()
        self._sequences = Sequences(case, self.serving.decode_steps, backend.device)
        whole = self._sequences.whole
        pages = sum(-(-keys // case.page_size) for keys in whole.kv_lens)
        capacity = Capacity(len(case.requests), max(case.total_queries, len(case.requests)), pages)
        self._buffers = MetadataBuffers(capacity, backend.device)
        self.notes: dict[str, None] = {}

    def stages(self, number: int) -> Iterator[tuple[str, Callable[[], Measure | str | None]]]:
        backend, sequences = self._backend, self._sequences
        low = backend.contract.precision_for(self._case) != "fp32"
        batch, projection = sequences.step(number)
        # Asked before any of the backend's stages sees the step.
        if refusal := backend.contract.refusal(batch.case):
            raise NotApplicable(f"at decode step {number}: {refusal}")
        yield "metadata", partial(stages.metadata, batch, backend, self._buffers)
        if self._case.kind == "paged":
            yield "qkv", partial(stages.projection, batch, projection, sequences, self.serving.bias)
        if self.serving.rope:
            yield "rope", partial(stages.rope, batch, self._ask, self.serving.rope, low)
        yield "append", partial(stages.append, batch, self._ask, sequences)
        yield "attend", partial(self._attend, batch)
        if self._case.fp8_out:
            scaled = copy.copy(batch)
            scaled.case = replace(batch.case, fp8_out=True, out_scale=self._case.out_scale)
            scaled.out_dtype, scaled.out_scale = FP8, self._case.out_scale
            yield "fp8-output", partial(self._attend, scaled)

    def _attend(self, batch: StepBatch) -> Measure:
        if refusal := self._backend.contract.refusal(batch.case):
            raise Unsupported(refusal)
        tokens = self._sequences.tokens(batch.case, batch.q.clone())
        altered = self.serving.bias or self.serving.rope  # a pattern's equal scores are then no longer equal
        case = replace(batch.case, values="normal") if altered else batch.case
        try:
            problem = Problem(case, batch.device, tokens)
            return judge_run(Trial(problem, self._backend, batch, watch_inputs=False))
        except KernelError as error:
            return Measure(str(error), symptom="run")
        finally:
            if route := getattr(self._backend.kernel, "route", ""):
                self.notes[f"{'prefill' if batch.max_qo_len > 1 else 'decode'} by {route}"] = None

    def _ask(self, step: str, batch: StepBatch) -> bool:
        try:
            self._backend.call(step, batch)
        except Unsupported as error:
            self.notes[f"{error}, so the harness does that stage"] = None
            return False
        return True
