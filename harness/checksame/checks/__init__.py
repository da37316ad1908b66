"""The properties that a backend is held to, and the runner that applies them."""

from checksame.checks.isolation import IsolatedRunner
from checksame.checks.results import BackendInfo, CaseResult, Finding, Measure, Outcome, Result
from checksame.checks.runner import Runner

__all__ = ["BackendInfo", "CaseResult", "Finding", "IsolatedRunner", "Measure", "Outcome", "Result", "Runner"]
