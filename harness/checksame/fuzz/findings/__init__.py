"""Turns the failures of a campaign into findings: one for each fault, shrunk and explained."""
