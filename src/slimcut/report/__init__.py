"""Tables and plots, made from a result's JSON alone."""
