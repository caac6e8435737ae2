"""Models whose outputs feed their next run: state that is carried, and decoders."""
