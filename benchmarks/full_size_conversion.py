"""Converts a random Hunyuan3D-2.1 checkpoint of the real size and layout, and runs its DiT once in bfloat16.

    python -m benchmarks.full_size_conversion TEMPORARY_DIRECTORY

It requires PyTorch to write the checkpoint, 16 GB of disk space, and 24 GB of memory for the forward pass.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

MANIFEST_DIRECTORY = Path(__file__).parent.parent / "tests" / "reference" / "manifests"
# By the top-level key of the checkpoint.
MANIFEST_NAMES = {
    "model": "hunyuan3d_dit.json",
    "vae": "hunyuan3d_vae.json",
    "conditioner": "hunyuan3d_conditioner.json",
}
MAX_CONVERSION_MEMORY_GB = 4


def write_random_checkpoint(directory: Path) -> None:
    """Writes a checkpoint and its config to `directory/release`, in the upstream layout."""
    import torch

    # Each tensor is a slice of this buffer, at a random offset.
    noise = torch.randn(2**25).half()

    def make_random_tensor(name: str, shape: list[int]) -> torch.Tensor:
        offset = int(torch.randint(2**23, ()))
        values = noise[offset : offset + torch.Size(shape).numel()].reshape(shape)
        if len(shape) > 1:
            return values * shape[-1] ** -0.5
        # A one-dimensional weight is the scale of a normalization layer.
        mean = 1 if name.endswith("weight") else 0
        return values * 0.1 + mean

    manifests = {key: json.loads((MANIFEST_DIRECTORY / name).read_text()) for key, name in MANIFEST_NAMES.items()}
    config = {key: {"params": manifest["config"]} for key, manifest in manifests.items()}
    config["image_processor"] = {"size": 512, "border_ratio": 0.15}
    checkpoint_directory = directory / "release" / "hunyuan3d-dit-v2-1"
    checkpoint_directory.mkdir(parents=True)
    (checkpoint_directory / "config.yaml").write_text(yaml.safe_dump(config))

    state_dicts = {
        key: {name: make_random_tensor(name, shape) for name, shape in manifest["shapes"].items()}
        for key, manifest in manifests.items()
    }
    checkpoint_path = checkpoint_directory / "model.fp16.ckpt"
    torch.save(state_dicts, checkpoint_path)
    print(f"Checkpoint: {checkpoint_path.stat().st_size:,} bytes")


def run_forward_pass(directory: Path) -> None:
    """Loads `directory/model`, runs its DiT on random inputs, and prints the time without compilation."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    import axolotl_jax
    from axolotl_jax.models.dit import Context
    from axolotl_jax.models.networks import Networks

    model = axolotl_jax.load(directory / "model")
    rng = np.random.default_rng(0)
    dit_config = model.config.dit
    context_token_count = 1 + model.config.conditioner.images.grid_size**2
    latents = rng.standard_normal((1, dit_config.tokens, dit_config.channels), np.float32)
    context = Context(jnp.asarray(rng.standard_normal((1, context_token_count, dit_config.context_width), np.float32)))
    timesteps = np.full(1, 0.5, np.float32)
    inputs = ({"params": model.params["dit"]}, latents, timesteps, context)
    compiled_dit = jax.jit(Networks.from_config(model.config).dit.apply).lower(*inputs).compile()

    start_time = time.monotonic()
    velocity = np.asarray(compiled_dit(*inputs)[0])
    assert np.isfinite(velocity).all()
    elapsed_seconds = time.monotonic() - start_time
    print(f"One {model.config.dtype} pass: {elapsed_seconds:.0f} s, output standard deviation {velocity.std():.2f}")


def measure_subprocess(label: str, *python_arguments: str) -> float:
    """Runs Python with `python_arguments`, prints its time under `label`, and returns its peak RSS in GB."""
    start_time = time.monotonic()
    process = subprocess.Popen([sys.executable, *python_arguments])
    _, wait_status, resource_usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"{label} failed with exit status {os.waitstatus_to_exitcode(wait_status)}")
    peak_memory_gb = resource_usage.ru_maxrss * 1024 / 1e9
    print(f"{label}: {time.monotonic() - start_time:.0f} s, peak memory {peak_memory_gb:.2f} GB", flush=True)
    return peak_memory_gb


def main(parent_directory: str) -> int:
    """Runs each stage in a subprocess. Returns 1 if conversion needs `MAX_CONVERSION_MEMORY_GB` or more."""
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        measure_subprocess("Writing", __file__, "write", directory)
        convert_arguments = ["convert", f"{directory}/release", "-o", f"{directory}/model"]
        conversion_memory_gb = measure_subprocess("Converting", "-m", "axolotl_jax", *convert_arguments)
        measure_subprocess("Loading and running", __file__, "forward", directory)
    return 0 if conversion_memory_gb < MAX_CONVERSION_MEMORY_GB else 1


if __name__ == "__main__":
    if len(sys.argv) == 3:
        # A subprocess of `main`, with the arguments STAGE DIRECTORY.
        run_stage = {"write": write_random_checkpoint, "forward": run_forward_pass}[sys.argv[1]]
        run_stage(Path(sys.argv[2]))
    else:
        sys.exit(main(sys.argv[1]))
