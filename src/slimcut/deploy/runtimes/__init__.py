"""The runtimes that devices have: one converter a file, one row in `table`, and one opener in `runners`."""
