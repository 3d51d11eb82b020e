"""Recipes, stages and whole runs, and the Python verbs that join pruning to files."""
