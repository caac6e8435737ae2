"""Runs any model with bfloat16 semantics. It never sees a plan."""
