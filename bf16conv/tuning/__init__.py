"""The search for the most bfloat16 that meets a tolerance."""
