"""The commands: options become a Config, then Inputs, a Plan of stages and a Result. See docs/architecture.md."""
