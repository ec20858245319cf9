"""Exports a scene as GLB. Runs in Blender's own Python: `blender --background --python THIS -- INPUT OUTPUT.glb`."""

import sys

import bpy
import numpy as np

# The glTF exporter of Debian 12 uses `np.bool`, which that release's NumPy has removed.
np.bool = np.bool_  # type: ignore[misc]

input_path, output_path = sys.argv[-2:]
suffix = input_path.rpartition(".")[2].lower()
if suffix == "blend":
    bpy.ops.wm.open_mainfile(filepath=input_path, use_scripts=False)
    if bpy.context.object and bpy.context.object.mode != "OBJECT":
        bpy.ops.object.mode_set(mode="OBJECT")
else:
    bpy.ops.wm.read_factory_settings(use_empty=True)
    importers = {"fbx": bpy.ops.import_scene.fbx, "dae": bpy.ops.wm.collada_import, "abc": bpy.ops.wm.alembic_import}
    importers.get(suffix, bpy.ops.wm.usd_import)(filepath=input_path)

# The exporter evaluates the viewport settings, so copy the render settings over them.
view_layer = bpy.context.view_layer
for scene_object in bpy.context.scene.objects:
    scene_object.hide_render |= scene_object.name not in view_layer.objects
    for modifier in scene_object.modifiers:
        modifier.show_viewport = modifier.show_render
        if modifier.type in ("SUBSURF", "MULTIRES"):
            modifier.levels = modifier.render_levels
    if scene_object.type == "MESH" and scene_object.data.shape_keys:
        # The exporter applies shape keys only to a mesh that has a modifier.
        scene_object.modifiers.new("apply_shape_keys", "TRIANGULATE")
view_layer.update()
bpy.ops.export_scene.gltf(
    filepath=output_path,
    export_format="GLB",
    export_apply=True,
    export_animations=False,
    export_skins=False,
    export_morph=False,
    use_renderable=True,
    use_active_scene=True,
)
