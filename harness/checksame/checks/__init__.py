"""The properties that a backend is held to, one in each file."""

from checksame.checks.results import BackendInfo, CaseResult, Finding, Measure, Outcome, Result

__all__ = ["BackendInfo", "CaseResult", "Finding", "Measure", "Outcome", "Result"]
