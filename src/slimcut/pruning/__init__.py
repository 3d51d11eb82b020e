"""Score channels, plan a cut for a selector or a budget, make it, check it and recover from it."""
