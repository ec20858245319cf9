"""A key-value store on disk for finished work that is not yet in a TFDS directory."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from axolotl_jax.filesystem import write_file_atomically, write_json


@dataclass(frozen=True)
class StagingArea:
    """Binary records and JSON metadata by key. Any number of processes and machines may write concurrently.

    Every write is atomic, so the files that a killed run leaves are valid.
    """

    directory: Path

    @property
    def metadata_directory(self) -> Path:
        """The directory of the JSON metadata."""
        return self.directory / "notes"

    def get_record_path(self, key: str) -> Path:
        """Returns the path of the record `key`, whether or not it exists."""
        return self.directory / "records" / key[:2] / key

    def list_keys(self) -> set[str]:
        """Returns the keys of the staged records."""
        return {path.name for path in self.directory.glob("records/??/[!.]*")}

    def write_record(self, key: str, record: bytes) -> None:
        """Stores `record` under `key`."""
        with write_file_atomically(self.get_record_path(key)) as temporary_path:
            temporary_path.write_bytes(record)

    def write_metadata(self, key: str, metadata: Any) -> None:
        """Stores the JSON-serializable `metadata` under `key`."""
        write_json(self._get_metadata_path(key), metadata)

    def read_metadata(self, key: str) -> Any:
        """Returns the metadata stored under `key`, or None if there is none."""
        path = self._get_metadata_path(key)
        return json.loads(path.read_bytes()) if path.exists() else None

    def _get_metadata_path(self, key: str) -> Path:
        return self.metadata_directory / key[:2] / key


def compute_cache_key(*values: object) -> str:
    """Returns a 32-digit hexadecimal hash of the `repr` of `values`, so their types and their order matter."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
