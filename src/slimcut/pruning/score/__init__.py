"""What removing a channel costs the model."""
