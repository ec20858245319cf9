"""Training of the shape VAE (`stage="autoencoder"`) or of the flow matching model (`stage="flow"`), in one loop."""
