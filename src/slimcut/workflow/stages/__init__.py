"""One file for each kind of stage that a plan can hold."""
