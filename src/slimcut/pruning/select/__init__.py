"""Which channels to remove, for a budget, a ratio or a threshold."""
