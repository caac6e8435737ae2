"""Reads and writes rule files and target tables."""
