"""The path type of `gs://` URLs: that of `etils.epath`, which Orbax and TFDS also use, with pathlib's semantics."""

import os
from typing import Self

import fsspec
from etils.epath.gpath import PosixGPath


class GcsPath(PosixGPath):
    """A path in a Google Cloud Storage bucket. Each method replaces one in which epath differs from pathlib."""

    def resolve(self, strict: bool = False) -> Self:
        """Returns this path, which is absolute. epath would prepend the working directory."""
        return self

    def is_file(self) -> bool:
        """Returns whether this object exists. epath would return True for a missing one."""
        return self.exists() and not self.is_dir()

    def stat(self) -> os.stat_result:
        """Returns a result in which only `st_size` and `st_mtime` are set."""
        result = super().stat()
        return os.stat_result((0, 0, 0, 0, 0, 0, result.length, 0, result.mtime, 0))

    def rename(self, target: os.PathLike[str]) -> Self:
        """Moves this object or directory. epath would require the parent of `target` to contain an object."""
        fsspec.filesystem("gs").mv(str(self), str(target), recursive=True)
        return type(self)(target)
