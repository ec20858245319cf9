"""Applications built on shape completion: editing, single-photo reconstruction, physics export and the viewer."""
