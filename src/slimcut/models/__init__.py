"""Built-in networks, MODEL lookup, weight files and classifier heads."""
