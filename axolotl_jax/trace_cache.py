"""Stores traced programs on disk with `jax.export`, so that a later command does not trace them again.

JAX's compilation cache is keyed by the traced program, so it saves compilation but not tracing. The key here covers
everything that tracing depends on: the arguments, this package's source, the libraries and the environment. It cannot
cover a user's Python code, so only commands that run none enable this cache.
"""

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from axolotl_jax.filesystem import write_file_atomically

TRACED_LIBRARIES = ("jax", "jaxlib", "flax", "numpy")
ENVIRONMENT_PREFIXES = ("JAX_", "AXOLOTL_")
# Each version of the source, the libraries or the environment has its own directory. The oldest are deleted.
MAX_VERSION_COUNT = 4
MAX_PROGRAMS_PER_VERSION = 512
# The programs of other platforms contain cuDNN or Pallas kernels, not all of which JAX can export.
SUPPORTED_PLATFORM = "cpu"
DIGEST_SIZE = hashlib.sha256().digest_size

_active_directory: Path | None = None


@contextlib.contextmanager
def enable_trace_cache(directory: Path) -> Iterator[None]:
    """Makes the functions of `jit_with_trace_cache` store their programs under `directory`, in every thread."""
    global _active_directory
    _active_directory = directory / _compute_version_hash()
    try:
        yield
    finally:
        _active_directory = None


def register_output_type[Class: type](named_tuple_class: Class) -> Class:
    """Allows a function of `jit_with_trace_cache` to return `named_tuple_class`, which is returned unchanged."""
    name = f"{named_tuple_class.__module__}.{named_tuple_class.__qualname__}"
    jax.export.register_namedtuple_serialization(named_tuple_class, serialized_name=name)
    return named_tuple_class


def jit_with_trace_cache(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Returns `jax.jit(function, **jit_options)`, which reads its programs from the trace cache if that is enabled.

    The `repr` of each static argument must identify its value.
    """

    @functools.wraps(function)
    def call_stored_program(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        tracers = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

        def call_with_arrays(*arrays: jax.Array) -> Any:
            traced_leaves = dict(enumerate(leaves)) | dict(zip(tracers, arrays, strict=True))
            traced_args, traced_kwargs = jax.tree.unflatten(structure, traced_leaves.values())
            return function(*traced_args, **traced_kwargs)

        leaf_types = [jax.typeof(leaf) if index in tracers else leaf for index, leaf in enumerate(leaves)]
        key = repr((function.__module__, function.__qualname__, structure, leaf_types))
        program = _load_program(key, lambda: jax.export.export(jax.jit(call_with_arrays))(*tracers.values()))
        return program.call(*tracers.values())

    traced_function = jax.jit(function, **jit_options)
    stored_function = jax.jit(call_stored_program, **jit_options)

    @functools.wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        is_enabled = _active_directory is not None and jax.default_backend() == SUPPORTED_PLATFORM
        # A stored program supports neither `vmap` nor differentiation.
        if is_enabled and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            return stored_function(*args, **kwargs)
        return traced_function(*args, **kwargs)

    return call_function


def _load_program(key: str, export_program: Callable[[], jax.export.Exported]) -> jax.export.Exported:
    """Returns the program that is stored under `key`, after storing `export_program()` if none is intact."""
    assert _active_directory is not None
    path = _active_directory / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[DIGEST_SIZE:]).digest() == content[:DIGEST_SIZE]:
            return jax.export.deserialize(bytearray(content[DIGEST_SIZE:]))
    serialized = export_program().serialize()
    with contextlib.suppress(OSError):  # A read-only or full cache only makes the next run slower.
        with write_file_atomically(path) as temporary_path:
            temporary_path.write_bytes(hashlib.sha256(serialized).digest() + serialized)
        for old_path in _list_newest_first(path.parent)[MAX_PROGRAMS_PER_VERSION:]:
            old_path.unlink()
        for old_directory in _list_newest_first(path.parent.parent)[MAX_VERSION_COUNT:]:
            shutil.rmtree(old_directory)
    # Serialization changes the program's text, and with it the key under which JAX caches the compiled program.
    return jax.export.deserialize(serialized)


def _list_newest_first(directory: Path) -> list[Path]:
    """Returns the entries of `directory` whose name is a SHA-256."""
    return sorted(directory.glob("[0-9a-f]" * 2 * DIGEST_SIZE), key=lambda path: -path.stat().st_mtime)


def _compute_version_hash() -> str:
    """Returns the SHA-256 of this package's source, the versions of `TRACED_LIBRARIES` and the environment."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith(ENVIRONMENT_PREFIXES))
    digest = hashlib.sha256(repr((environment, list(map(version, TRACED_LIBRARIES)))).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
