"""The properties that a backend is held to, one in each file."""

from checksame.checks.results import BackendInfo, CaseResult, Finding, Outcome, Result
from checksame.judge.verdict import Measure

__all__ = ["BackendInfo", "CaseResult", "Finding", "Measure", "Outcome", "Result"]
