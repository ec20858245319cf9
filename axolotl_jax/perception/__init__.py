"""Third-party vision models, loaded through transformers. They require the `photo` extra."""
