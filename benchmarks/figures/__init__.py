"""Measure the tables of docs/benchmarks.md on one revision of the code, and write them there."""
