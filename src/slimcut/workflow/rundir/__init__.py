"""The folder that a command writes to, its lock and its journal."""
