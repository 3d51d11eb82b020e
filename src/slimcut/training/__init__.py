"""The one training loop, its schedule, and the L1 penalty on gamma."""
