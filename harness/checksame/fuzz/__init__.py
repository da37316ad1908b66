"""Draws cases, runs them, and shrinks those that fail."""

from checksame.fuzz.campaign import Budget, Campaign
from checksame.fuzz.limits import Limits, Scope
from checksame.fuzz.tally import Summary

__all__ = ["Budget", "Campaign", "Limits", "Scope", "Summary"]
