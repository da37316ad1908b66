"""Runs cases on backends, in this process or in worker processes, and sorts out their failures.

Import the modules directly: `forking` must load without torch.
"""
