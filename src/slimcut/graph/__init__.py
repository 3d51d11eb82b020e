"""Which channels belong together: a recorded forward pass, a rule for each operation, and pins with reasons."""
