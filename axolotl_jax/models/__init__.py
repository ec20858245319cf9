"""The networks, in Flax Linen, with their input preprocessing and flow matching.

Arrays have the shape (batch, tokens, channels) unless a signature says otherwise. Attributes that are assigned in a
`setup`, and every `name=`, are parameter paths in stored checkpoints and must not be renamed.
"""
