"""Mesh editing: regenerates one region and preserves the rest of the surface (section 4.6.1)."""

from axolotl_jax.apps.editing.painting import Painting, render_editable_view
from axolotl_jax.apps.editing.pipeline import Drift, EditResult, edit

__all__ = ["Drift", "EditResult", "Painting", "edit", "render_editable_view"]
