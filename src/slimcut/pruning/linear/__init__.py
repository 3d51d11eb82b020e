"""The least-squares kit that scoring and recovery share."""
