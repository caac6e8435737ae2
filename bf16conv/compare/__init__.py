"""Measures how far two models' results are apart, and finds the nodes to blame."""
