"""Renders results for terminals and files. Import the modules directly."""
