"""The page, plots and tables of a run, made from its JSON alone."""
