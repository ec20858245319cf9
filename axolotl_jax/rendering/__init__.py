"""Software rendering of meshes and Gaussian splats to color and depth, without OpenGL."""

from axolotl_jax.rendering.shading import RenderedViews, render_mesh

__all__ = ["RenderedViews", "render_mesh"]
