"""All file output: atomic, and never over a file that the command did not write.

Each output directory has an index, ``.afa_d2/ledger.jsonl``, with the owners and the content digest
of every file written. An edited file is therefore protected, and a moved directory stays valid.
"""

import errno
import hashlib
import json
import os
import shutil
import socket
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from .errors import UserError, format_truncated_list

_INDEX_FILE = "ledger.jsonl"
METADATA_DIRECTORY = ".afa_d2"
_LEASE_SECONDS = 30

RelativePath = str | Path  # to the output directory


class WriteError(OSError):
    """The disk is full, or the directory is not writable. Existing files are intact."""


class _IndexEntry(NamedTuple):
    digest: str
    owners: list[str]
    source: str


class OutputDirectory:
    """A command's output files in one directory. Safe across threads and processes."""

    def __init__(self, directory: str | Path, *owners: str, overwrite: bool = False) -> None:
        """
        Args:
            directory: created at the first write.
            owners: a file may be replaced by a writer that shares one of these with its author.
            overwrite: any file may be replaced.
        """
        self.directory = Path(directory)
        self.owners = list(owners)
        self.overwrite = overwrite
        self._metadata_directory = self.directory / METADATA_DIRECTORY
        self._index_path = self._metadata_directory / _INDEX_FILE
        self._index = _read_index(self._index_path)
        for staging in self._metadata_directory.glob(f"partial.*.{socket.gethostname()}"):
            process_id = int(staging.name.split(".")[1])
            if not psutil.pid_exists(process_id):
                shutil.rmtree(staging, ignore_errors=True)

    def get_sources(self, name: RelativePath) -> set[str]:
        """Return the recorded sources of an unmodified file of these owners; else an empty set."""
        entries = self._index.get(Path(name).as_posix(), [])
        entries = [entry for entry in entries if not set(self.owners).isdisjoint(entry.owners)]
        path = self.directory / name
        if not (entries and path.is_file()):
            return set()
        digest = compute_file_digest(path)
        return {entry.source for entry in entries if entry.digest == digest}

    def is_writable(self, name: RelativePath) -> bool:
        path = self.directory / name
        if not os.path.lexists(path):
            return True
        return (self.overwrite and path.is_file()) or bool(self.get_sources(name))

    def check_writable(self, names: Iterable[RelativePath]) -> None:
        """Raise `UserError` if any of ``names`` may not be written. Call it before the work."""
        if conflicts := [self.directory / name for name in names if not self.is_writable(name)]:
            raise UserError(
                f"This would overwrite {format_truncated_list(conflicts, 3)}, which this command "
                "did not write or which has changed since. Choose another path, or pass "
                "--overwrite."
            )

    def register_existing(self, name: RelativePath) -> None:
        """Index a file whose content shows that it belongs to these owners."""
        if (self.directory / name).is_file() and not self.get_sources(name):
            self._add_to_index(name, self.directory / name, source="")

    @contextmanager
    def stage_file(self, name: RelativePath, source: str = "") -> Iterator[Path]:
        """Yield a temporary path. It and its sibling files are published if the block succeeds.

        Args:
            name: the final path.
            source: identifies the inputs that the file was computed from, for `get_sources`.
        """
        name = Path(name)
        staging = None
        try:
            self._metadata_directory.mkdir(parents=True, exist_ok=True)
            staging = tempfile.mkdtemp(
                suffix=f".{socket.gethostname()}",
                prefix=f"partial.{os.getpid()}.",
                dir=self._metadata_directory,
            )
            yield Path(staging, name.name)
            # The named file goes last, so that its presence implies its siblings'.
            staged_paths = sorted(Path(staging).iterdir(), key=lambda path: path.name == name.name)
            self.check_writable(name.with_name(path.name) for path in staged_paths)
            for path in staged_paths:
                with path.open("ab") as file:
                    os.fsync(file.fileno())
                self._publish(path, name.with_name(path.name), source)
        except WriteError:
            raise
        except OSError as error:
            raise WriteError(
                f"Could not write {self.directory / name}: {error.strerror or error}. Earlier "
                "files are intact. Free some disk space, or choose another directory."
            ) from error
        finally:
            if staging:
                shutil.rmtree(staging, ignore_errors=True)

    def write(self, name: RelativePath, content: bytes | str, source: str = "") -> None:
        """Write a file atomically.

        Args:
            name, source: as for `stage_file`.
            content: text is encoded as UTF-8.
        """
        with self.stage_file(name, source) as path:
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def move(self, name: RelativePath, new_name: RelativePath, source: str) -> None:
        """Rename a file within the directory.

        Args:
            name, new_name: the present and the new path.
            source: as for `stage_file`.
        """
        self.check_writable([new_name])
        self._publish(self.directory / name, new_name, source)

    def remove(self, name: RelativePath) -> None:
        """Delete a file if it `is_writable`."""
        if self.is_writable(name):
            (self.directory / name).unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other jobs from the directory. The lock ends at the latest with the process."""
        self._metadata_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = _acquire_lock(self._metadata_directory)
        except Timeout as error:
            raise UserError(
                f"Another run is using {self.directory}. Wait for it, or use another directory."
            ) from error
        try:
            for staging in self._metadata_directory.glob("partial.*"):
                if any(staging.glob("model_*.pth")):  # of a run that was killed on another machine
                    shutil.rmtree(staging, ignore_errors=True)
            yield
        finally:
            lock.release()

    def _publish(self, path: Path, name: RelativePath, source: str) -> None:
        self._add_to_index(name, path, source)  # first, so that a kill leaves no unindexed file
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.replace(self.directory / name)

    def _add_to_index(self, name: RelativePath, path: Path, source: str) -> None:
        key = Path(name).as_posix()
        entry = _IndexEntry(compute_file_digest(path), self.owners, source)
        self._metadata_directory.mkdir(parents=True, exist_ok=True)
        with self._index_path.open("a") as index_file:
            index_file.write(f"\n{json.dumps([key, *entry])}")
        self._index[key].append(entry)


def read_output_digests(directory: str | Path) -> dict[str, set[str]]:
    """Return the digests of all that commands have written to a directory, by relative path."""
    entries_by_name = _read_index(Path(directory, METADATA_DIRECTORY, _INDEX_FILE))
    return {name: {x.digest for x in entries} for name, entries in entries_by_name.items()}


def _read_index(path: Path) -> dict[str, list[_IndexEntry]]:
    index = defaultdict(list)
    for line in path.read_bytes().splitlines() if os.path.isfile(path) else ():
        with suppress(TypeError, ValueError):  # a line truncated by a kill
            name, *fields = json.loads(line)
            index[name].append(_IndexEntry(*fields))
    return index


def reserve_output_file(path: Path, owner: str, overwrite: bool = False) -> OutputDirectory:
    """Check that a command's single output file is writable, and return its directory.

    Args:
        path: the output file.
        owner, overwrite: as for `OutputDirectory`.
    """
    outputs = OutputDirectory(path.parent, owner, overwrite=overwrite)
    outputs.check_writable([path.name])
    return outputs


def find_free_name(is_free: Callable[[str], bool], *stems: str, suffix: str = "") -> str:
    """Name an output whose path the user did not choose.

    Args:
        is_free: tells whether a name is available.
        stems: tried in order; then the last one with ``_2``, ``_3`` and so on.
        suffix: appended to each.
    """
    candidates = chain(stems, (f"{stems[-1]}_{number}" for number in count(2)))
    return next(stem + suffix for stem in candidates if is_free(stem + suffix))


def read_text(path: str | Path) -> str:
    """Read a user's UTF-8 text file, with or without a byte order mark."""
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path} is not UTF-8 text, at line {line_number}. Save it again as UTF-8."
        ) from error


def compute_file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return compute_digest(iter(lambda: file.read(1 << 20), b""))


def compute_digest(parts: Iterable[object]) -> str:
    """Hash bytes as they are, and anything else by its ``repr``."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:24]


def _acquire_lock(directory: Path) -> BaseFileLock:
    lock: BaseFileLock = FileLock(directory / "lock", thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # Some Lustre and NFS mounts have no flock. A lease expires with its holder's heartbeat, so
        # a requeued job on another node can take it over.
        lock = SoftFileLease(directory / "lease", lease_duration=_LEASE_SECONDS, thread_local=False)
        lock.acquire(timeout=1.5 * _LEASE_SECONDS)
    return lock
