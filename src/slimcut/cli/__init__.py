"""Argument parsing and display. Nothing here imports torch until a command runs."""
