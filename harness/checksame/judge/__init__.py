"""Decides whether a result is right (`verdict`, `tensors`), and explains a wrong one (`explain`)."""
