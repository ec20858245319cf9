"""Readers and writers for meshes, point clouds and captures."""
