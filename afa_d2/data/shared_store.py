"""An append-only store of arrays that worker processes share, under any start method."""

import fcntl
import mmap
import os
import pickle
import struct
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

# The file begins with the number of bytes in use, and each entry with its header's length.
_LENGTH = struct.Struct("Q")
_ALIGNMENT = 64


class SharedStore:
    """A mapping in one anonymous file, which no process copies and no crash leaves behind.

    Values are pickled with their NumPy arrays out of band, and come back as read-only views of the
    file. Each process may call it from one thread.
    """

    def __init__(self, capacity: int, descriptor: Any = None) -> None:
        """
        Args:
            capacity: in bytes. Only those in use take memory.
            descriptor: a `DupFd` of another process's store, to attach to.
        """
        self._descriptor = descriptor.detach() if descriptor else _create_file(capacity)
        weakref.finalize(self, os.close, self._descriptor)
        self._capacity = capacity
        self._view = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
        self._values: dict[str, Any] = {}
        self._indexed_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedStore, (self._capacity, DupFd(self._descriptor))

    @property
    def used_bytes(self) -> int:
        return _LENGTH.unpack_from(self._view)[0]

    def get(self, key: str) -> Any:
        """Return the value that any process has stored under ``key``, or None."""
        if key not in self._values:
            self._index_new_entries()
        return self._values.get(key)

    def add(self, key: str, value: Any) -> None:
        """Store an entry, unless its key is present or the capacity would be exceeded.

        Args:
            key: identifies the entry in every process.
            value: any picklable object.
        """
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        arrays = [buffer.raw() for buffer in buffers]
        header = pickle.dumps((key, pickled, [len(array) for array in arrays]))
        parts: list[bytes | memoryview] = [_LENGTH.pack(len(header)) + header, *arrays]
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)  # released if the process dies
        try:
            end = self.used_bytes
            entry_bytes = sum(_align(len(part)) for part in parts)
            if end + entry_bytes > self._capacity or self.get(key) is not None:
                return
            for part in parts:
                if os.pwrite(self._descriptor, part, _ALIGNMENT + end) < len(part):
                    return
                end += _align(len(part))
            os.pwrite(self._descriptor, _LENGTH.pack(end), 0)  # publishes the entry
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _index_new_entries(self) -> None:
        entries = self._view[_ALIGNMENT:]
        while (offset := self._indexed_bytes) < self.used_bytes:
            (header_length,) = _LENGTH.unpack_from(entries, offset)
            header = entries[offset + _LENGTH.size :][:header_length]
            key, pickled, array_lengths = pickle.loads(header)
            offset += _align(_LENGTH.size + header_length)
            buffers = []
            for length in array_lengths:
                buffers.append(entries[offset : offset + length])
                offset += _align(length)
            self._values[key] = pickle.loads(pickled, buffers=buffers)
            self._indexed_bytes = offset


def _create_file(capacity: int) -> int:
    if hasattr(os, "memfd_create"):  # memory that the size of /dev/shm does not limit
        descriptor = os.memfd_create("afa_d2_samples")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _ALIGNMENT + capacity)
    return descriptor


def _align(length: int) -> int:
    return length + -length % _ALIGNMENT
