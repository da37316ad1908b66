"""Checks of what real callers do around one attention call."""

from checksame.checks.flows import capacity, devices, serving

FLOW_CHECKS = {"devices": devices.check, "capacity": capacity.check, "serving": serving.check}
