"""Inputs that are made up, for a check with no data."""
