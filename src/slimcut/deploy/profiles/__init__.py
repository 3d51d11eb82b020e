"""Latency on another device: cuts to time there, the script that times them, and the model that their times give."""
