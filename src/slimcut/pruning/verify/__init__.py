"""Whether a cut is right: by replay, and by its numbers."""
