"""Locks that keep two processes from writing one directory, and writers away from a dataset that is being read."""

import _thread
import errno
import logging
import os
import shutil
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import is_gcs_path, is_storage_error

LOCK_FILE_NAME = ".axolotl-lock"
READER_LOCK_FILE_NAME = ".axolotl-readers"
LEASE_RENEWAL_SECONDS = 10.0
# A lease that has not changed for this many renewal intervals was left by a process that has exited.
LEASE_EXPIRY_INTERVAL_COUNT = 3
LOCKED_REASON = "another run is writing to it"

logger = logging.getLogger(__name__)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Holds an exclusive lock on `directory`, or raises `InputError` if another process holds it.

    The operating system releases a local lock when its process exits, for any reason. A directory that this call
    created is removed again if nothing was written to it.
    """
    from filelock import FileLock, Timeout

    if is_gcs_path(directory):
        with hold_gcs_lease(directory):
            yield
        return
    if directory.is_file():
        raise InputError("is a file, expected a directory", path=directory)
    already_existed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE_NAME, blocking=False).acquire()
    except Timeout as error:
        raise InputError(LOCKED_REASON, path=directory) from error
    with lock:
        try:
            yield
        finally:
            if not already_existed and [path.name for path in directory.iterdir()] == [LOCK_FILE_NAME]:
                shutil.rmtree(directory)


@contextmanager
def lock_for_reading(directory: Path) -> Iterator[None]:
    """Holds a shared lock on `directory`, which makes `exclude_readers` fail. Any number of readers may hold it.

    No command changes a dataset in a bucket, so none is taken there. Nor is one taken in a read-only directory that
    has no lock file.
    """
    import fcntl

    descriptor = None
    try:
        if not is_gcs_path(directory):
            descriptor = os.open(directory / READER_LOCK_FILE_NAME, os.O_RDONLY | os.O_CREAT, 0o666)
    except OSError as error:
        if not (isinstance(error, PermissionError) or is_storage_error(error)):
            raise
    if descriptor is None:
        yield
        return
    with _hold_file_lock(descriptor, fcntl.LOCK_SH, InputError(LOCKED_REASON, path=directory)):
        yield


@contextmanager
def exclude_readers(directory: Path) -> Iterator[None]:
    """Keeps readers out of the local `directory`, or raises `InputError` if a process holds `lock_for_reading`."""
    import fcntl

    descriptor = os.open(directory / READER_LOCK_FILE_NAME, os.O_RDWR | os.O_CREAT, 0o666)
    conflict = InputError("a training run is reading it; repeat this command after the run ends", path=directory)
    with _hold_file_lock(descriptor, fcntl.LOCK_EX, conflict):
        yield


@contextmanager
def hold_gcs_lease(directory: Path) -> Iterator[None]:
    """Holds a lease on the GCS `directory`, or raises `InputError` if another process holds it or takes it over.

    The lease is an object that its holder rewrites every `LEASE_RENEWAL_SECONDS`. Each write requires the generation
    that the writer last saw, or 0 for an absent object, so of several concurrent writers exactly one succeeds. It
    must be entered from the main thread, which is interrupted if the lease is lost.
    """
    lease = _GcsLease(directory)
    lease.acquire()
    released = Event()

    def raise_lease_lost(*_: object) -> None:
        raise InputError("the lease expired, and another run has taken it over", path=directory)

    def renew_until_released() -> None:
        while not released.wait(LEASE_RENEWAL_SECONDS):
            try:
                is_held = lease.write_token()
            except Exception:  # The client has many types of transient errors, and the next attempt may succeed.
                logger.warning("%s: could not renew the lease", directory)
                logger.debug("The renewal failed", exc_info=True)
                continue
            if not is_held:
                _thread.interrupt_main(signal.SIGUSR2)
                return

    # SIGINT would not do, because a shell's background job ignores it.
    previous_handler = signal.signal(signal.SIGUSR2, raise_lease_lost)
    renewal_thread = Thread(target=renew_until_released)
    renewal_thread.start()
    try:
        yield
    finally:
        released.set()
        renewal_thread.join()
        signal.signal(signal.SIGUSR2, previous_handler)
        lease.release()


class _GcsLease:
    """The lease object of a GCS `directory`."""

    def __init__(self, directory: Path) -> None:
        from google.cloud.storage import Client

        bucket_name, _, self._name = str(directory / LOCK_FILE_NAME).removeprefix("gs://").partition("/")
        self._directory = directory
        self._bucket = Client(project=None).bucket(bucket_name)
        self._owner = uuid.uuid4().hex
        self._generation = 0

    def acquire(self) -> None:
        """Creates the object, or replaces an expired one. Raises `InputError` if another process holds it."""
        from google.api_core.exceptions import GoogleAPIError

        try:
            self._generation = self._read_generation()
            if self._generation:
                time.sleep(LEASE_EXPIRY_INTERVAL_COUNT * LEASE_RENEWAL_SECONDS)
                if not self._read_generation():
                    self._generation = 0
            is_acquired = self.write_token()
        except GoogleAPIError as error:
            raise OSError(f"{self._directory}: cannot be locked: {error}") from error
        if not is_acquired:
            raise InputError(LOCKED_REASON, path=self._directory)

    def write_token(self) -> bool:
        """Rewrites the object unless another process has changed it, and returns whether this process holds it."""
        from google.api_core.exceptions import PreconditionFailed

        blob = self._bucket.blob(self._name)
        try:
            blob.upload_from_string(f"{self._owner} {uuid.uuid4().hex}", if_generation_match=self._generation)
        except PreconditionFailed:
            # The conflicting write may be this process's own, if its response was lost and the request was retried.
            blob = self._bucket.get_blob(self._name)
            if not blob or not self._is_own_token(blob):
                return False
        self._generation = blob.generation
        return True

    def release(self) -> None:
        """Deletes the object, unless another process has replaced it."""
        from google.api_core.exceptions import NotFound, PreconditionFailed

        with suppress(NotFound, PreconditionFailed):
            self._bucket.blob(self._name).delete(if_generation_match=self._generation)

    def _is_own_token(self, blob: Any) -> bool:
        from google.api_core.exceptions import NotFound

        with suppress(NotFound):
            return blob.download_as_bytes().startswith(self._owner.encode())
        return False

    def _read_generation(self) -> int:
        blob = self._bucket.get_blob(self._name)
        return blob.generation if blob else 0


@contextmanager
def _hold_file_lock(descriptor: int, operation: int, conflict: InputError) -> Iterator[None]:
    """Applies the flock(2) `operation` to `descriptor`, or raises `conflict`. Closes `descriptor` on exit."""
    import fcntl

    try:
        try:
            fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            raise conflict from None
        except OSError as error:
            # Lustre and NFS can be mounted without locks.
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        yield
    finally:
        os.close(descriptor)
