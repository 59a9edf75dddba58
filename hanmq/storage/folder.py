"""The files that a storage folder holds beside the database: a lock, a reserve and a token."""

import fcntl
import os
from pathlib import Path
from typing import IO

from hanmq.storage.base import StoreBusy

RESERVE_BYTES = 8 * 2**20


def sync_directory(path: Path) -> None:
    """Make the names in a directory survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.database = self.path / "hanmq.db"
        self._reserve = self.path / "reserve"
        self._token = self.path / "admin-token"
        self._lock: IO[bytes] | None = None

    def create(self) -> None:
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in missing:
            sync_directory(path.parent)

    def lock(self) -> None:
        self.create()
        self._lock = (self.path / "lock").open("ab")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreBusy(f"Another broker is using {self.path}. Stop it, or choose another storage.") from None

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def free_bytes(self) -> int:
        stats = os.statvfs(self.path)
        return stats.f_bavail * stats.f_frsize

    def keep_reserve(self) -> None:
        """Hold some of the disk back, since even deleting from a database needs room."""
        if not self._reserve.exists() or self._reserve.stat().st_size < RESERVE_BYTES:
            self._reserve.write_bytes(bytes(RESERVE_BYTES))

    def spend_reserve(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def kept_admin_token(self) -> str:
        return self._token.read_text("utf-8-sig").strip() if self._token.exists() else ""

    def admin_token(self, candidate: str) -> str:
        if kept := self.kept_admin_token():
            return kept
        self.create()
        self._token.touch(mode=0o600)
        with self._token.open("w") as file:
            print(candidate, file=file, flush=True)
            os.fsync(file.fileno())
        return candidate
