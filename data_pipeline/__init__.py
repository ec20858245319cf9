"""The data pipeline: mesh files to a TFDS dataset, cached latents, and training batches."""
