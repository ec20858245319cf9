"""Shape metrics, the paper's evaluation protocol, and sweeps over directories of meshes."""

from axolotl_jax.eval.metrics import score
from axolotl_jax.geometry.point_metrics import point_metrics

__all__ = ["point_metrics", "score"]
