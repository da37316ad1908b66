"""Draws cases, runs them, and shrinks those that fail."""

from checksame.fuzz.budget import Budget
from checksame.fuzz.campaign import Campaign
from checksame.fuzz.limits import Limits, Scope
from checksame.fuzz.tally import Summary

__all__ = ["Budget", "Campaign", "Limits", "Scope", "Summary"]
