"""Export folders: several models, with the configuration and tokenizer files that belong to them."""
