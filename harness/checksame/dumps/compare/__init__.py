"""Judges paired tensors in execution order, finds the first divergence, and describes it."""
