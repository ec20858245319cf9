"""Axolotl3D in JAX: complete 3D shapes from occluded views and partial point clouds."""

import importlib
from typing import Any

# The module that defines each public name. Imports are lazy, so that `axolotl --help` does not import JAX.
_EXPORT_MODULES = {
    "Capture": "io.capture",
    "InputError": "errors",
    "Latents": "completion.latents",
    "Model": "completion.model",
    "Observation": "observation",
    "Result": "completion.model",
    "SceneResult": "apps.scenes",
    "complete_scene": "apps.scenes",
    "edit": "apps.editing",
    "load": "completion.model",
    "read": "io.capture_reader",
    "read_instances": "io.instances",
    "read_photo": "apps.photo",
    "write_mesh": "io.mesh_writer",
    "write_physics": "apps.physics",
    "write_physics_scene": "apps.physics",
    "write_scene": "apps.scenes",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_EXPORT_MODULES[name]}")
    return getattr(module, name)
