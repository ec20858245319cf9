"""The paper's run with the corruptions of real captures, so that one model also accepts only points, or unposed views.

The camera distance varies, so this config needs its own dataset.
"""

from ml_collections import ConfigDict

from axolotl_jax.configs import paper


def get_config() -> ConfigDict:
    """Returns the `paper` training config with corruptions, 3D occluders and modality dropout."""
    config = paper.get_config()
    config.prepare.camera_distances = (2.5, 8.0)
    config.model.conditioner.optional_cameras = True
    config.regimes.update(occluders=1.0, points_alone_share=0.1, views_alone_share=0.1)
    config.regimes.faults.update(
        edge_points=0.08, misaligned=0.1, noisy=0.25, sparse=0.1, inexact_cameras=0.1, inexact_frame=0.3, unposed=0.08
    )
    return config
