"""Speed, memory and accuracy measurements. Run each from the repository root, as docs/benchmarks.md shows."""
