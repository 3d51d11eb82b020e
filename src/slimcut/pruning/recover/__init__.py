"""Mend a cut model: by folding constants, by new statistics, or by least squares."""
