"""Recorded outputs of real peers: one safetensors file for each backend."""
