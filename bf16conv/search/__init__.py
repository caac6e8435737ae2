"""Finds the nodes to keep in float32 by running plans: for mending, for tuning, and for the fixes that blame offers."""
