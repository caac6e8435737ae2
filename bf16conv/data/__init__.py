"""Reads the user's data, and fits it to a model's inputs."""
