import io
import json
import pickle
import shutil
import sys
import types
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.numpy import load_file, save_file


@pytest.fixture
def save_torch_checkpoint(monkeypatch):
    """A replacement for `torch.save` that writes every tensor as a column-major view of one shared storage."""
    fake_torch = types.ModuleType("torch")
    fake_torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    fake_torch_utils = types.ModuleType("torch._utils")
    fake_torch_utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})

    def save_checkpoint(path, state_dict):
        storage_chunks = [np.zeros(5, np.float32)]  # Padding, so that no tensor has an offset of 0.
        storage_sentinel = object()

        class TorchPickler(pickle.Pickler):
            def persistent_id(self, value):
                return ("storage", fake_torch.FloatStorage, "0", "cpu", 0) if value is storage_sentinel else None

            def reducer_override(self, value):
                if not isinstance(value, np.ndarray):
                    return NotImplemented
                offset = sum(map(len, storage_chunks))
                strides = tuple(np.cumprod([1, *value.shape[:-1]]).tolist())
                storage_chunks.append(value.ravel("F").astype(np.float32))
                arguments = (storage_sentinel, offset, value.shape, strides, False, OrderedDict())
                return fake_torch_utils._rebuild_tensor_v2, arguments

        buffer = io.BytesIO()
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "torch", fake_torch)
            patch.setitem(sys.modules, "torch._utils", fake_torch_utils)
            TorchPickler(buffer, protocol=2).dump(state_dict)
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("any/data.pkl", buffer.getvalue())
            with archive.open("any/data/0", "w", force_zip64=True) as entry:
                entry.write(np.concatenate(storage_chunks).tobytes())

    return save_checkpoint


@pytest.fixture
def release_directory(reference_directory, tmp_path):
    """A writable copy of the small Hunyuan3D-2.1 release."""
    source_directory = reference_directory / "checkpoints" / "Hunyuan3D-2.1"
    return shutil.copytree(source_directory, tmp_path / "release", copy_function=shutil.copyfile)


@pytest.fixture
def get_release_tensors(reference_directory):
    """A function that returns the tensors of the small release under a name prefix, with that prefix removed."""
    tensors = load_file(reference_directory / "sampler" / "weights.safetensors")

    def select_tensors(prefix):
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    return select_tensors


@pytest.fixture
def omni_directories(reference_directory, release_directory, get_release_tensors, save_torch_checkpoint, tmp_path):
    """The release directories of a small Hunyuan3D-Omni and of its DINOv2."""
    hunyuan_config = yaml.safe_load((release_directory / "hunyuan3d-dit-v2-1" / "config.yaml").read_text())
    vae_tensors = {f"sal.{name}": tensor for name, tensor in get_release_tensors("vae.").items()}
    point_encoder_tensors = load_file(reference_directory / "omni_points" / "weights.safetensors")
    omni_directory = tmp_path / "omni"
    save_torch_checkpoint(omni_directory / "model" / "pytorch_model.bin", get_release_tensors("model."))
    save_torch_checkpoint(omni_directory / "vae" / "pytorch_model.bin", vae_tensors)
    save_torch_checkpoint(omni_directory / "cond_encoder" / "pytorch_model.bin", point_encoder_tensors)
    (omni_directory / "model" / "config.json").write_text(json.dumps(hunyuan_config["model"]))
    del hunyuan_config["vae"]["params"]["scale_factor"]
    (omni_directory / "vae" / "config.json").write_text(json.dumps({"params": {"module_cfg": hunyuan_config["vae"]}}))
    (omni_directory / "License.txt").write_text("The agreement in full.")

    dino_directory = tmp_path / "dino"
    dino_directory.mkdir()
    save_file(get_release_tensors("conditioner.main_image_encoder.model."), dino_directory / "model.safetensors")
    dino_config = hunyuan_config["conditioner"]["params"]["main_image_encoder"]["kwargs"]["config"]
    (dino_directory / "config.json").write_text(json.dumps(dino_config))
    return omni_directory, dino_directory


@pytest.fixture
def image_path(reference_directory, tmp_path):
    """An RGBA image without a camera."""
    path = tmp_path / "image.png"
    Image.fromarray(load_file(reference_directory / "sampler" / "io.safetensors")["rgba"][0]).save(path)
    return path
