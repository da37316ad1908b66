"""Check a backend with one instance on each device: all are planned first, then each is run and judged."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from checksame.backends.kernel import Backend
from checksame.backends.registry import registered, resolve
from checksame.checks.trial import NotApplicable, Problem, Trial
from checksame.errors import ChecksameError
from checksame.judge.verdict import Measure
from checksame.problem import Case
from checksame.serving import PerDevice


def _on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class _Share:
    """The layers of a model that lie on one device."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.device, self._backend = device, backend
        if device != backend.device:
            try:
                with _on(device):
                    self._backend = resolve([backend.name], device).backends[0]
            except ChecksameError as error:
                raise NotApplicable(f"on {device}, {error}") from error

    def plan(self, case: Case) -> None:
        with _on(self.device):
            self._problem = Problem(case, self.device)
            self._batch = self._problem.batch()
            self._backend.plan(self._batch)

    def run(self) -> Measure:
        with _on(self.device):
            measure = self._problem.judge(self._backend.contract).output(self._backend.run(self._batch).out)
        return measure.prefixed(f"on {self.device}, ")


def gpus_like(chosen: torch.device) -> list[torch.device]:
    """Return the GPUs of the same model. A kernel that was built for one model need not run on another."""
    every = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [gpu for gpu in every if torch.cuda.get_device_name(gpu) == torch.cuda.get_device_name(chosen)]


def check(trial: Trial) -> Measure:
    backend, devices = trial.backend, [trial.backend.device]
    loadable = ":" in backend.name or backend.name in registered()  # a closure has only this instance
    if backend.device.type == "cuda" and loadable:
        devices = gpus_like(backend.device)
    shares = PerDevice(lambda device: _Share(backend, device))
    layers = [shares[device] for device in devices]
    shares.plan_all(trial.problem.case)
    worst = max((layer.run() for layer in layers), key=lambda measure: measure.severity)
    note = (
        f"{len(devices)} GPUs" if len(devices) > 1 else "one device only; the rest needs several GPUs alike"
    )
    return replace(worst, notes=(note,))
