"""The pseudo-label memory: one SQLite file with each teacher's labels for each image. See docs/formats.md."""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ismt.errors import DamagedFile, UserError

FORMAT_VERSION = 1
SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE images (key TEXT PRIMARY KEY, about TEXT NOT NULL, labels BLOB NOT NULL, checksum INTEGER NOT NULL);
"""


class Entry(NamedTuple):
    key: str
    name: str  # the file name as the user's dataset gives it
    path: str
    image_id: int | str
    height: int
    width: int
    labels: Sequence[np.ndarray]  # one array for each teacher


def pack(per_teacher: Sequence[np.ndarray]) -> bytes:
    counts = [len(per_teacher), *map(len, per_teacher)]
    return np.array(counts, "<i4").tobytes() + np.concatenate(per_teacher).astype("<f4").tobytes()


def unpack(blob: bytes) -> list[np.ndarray]:
    teachers = int.from_bytes(blob[:4], "little")
    labels = np.frombuffer(blob, "<f4", offset=4 + 4 * teachers).reshape(-1, 6).copy()
    return np.split(labels, np.frombuffer(blob, "<i4", teachers, 4).cumsum()[:-1])


class Memory:
    """One process at a time uses a file, so it takes no locks, which network file systems get wrong."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    @classmethod
    def open(cls, snapshot: Path) -> Self:
        """A snapshot, for reading, after a check of every row."""
        try:
            memory = cls(sqlite3.connect(f"{snapshot.absolute().as_uri()}?immutable=1&mode=ro", uri=True))
            (version,) = memory._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{snapshot} has format version {version}, but this ISMT reads up to {FORMAT_VERSION}. Upgrade ISMT."
                )
            rows = memory._db.execute("SELECT labels, checksum FROM images")
            intact = all(zlib.crc32(labels) == checksum for labels, checksum in rows)
            if not intact or memory._db.execute("PRAGMA quick_check").fetchone() != ("ok",):
                raise DamagedFile(f"{snapshot} is damaged: its contents do not match their checksums.")
        except sqlite3.DatabaseError as error:
            raise DamagedFile(f"{snapshot} is missing or damaged: {error}.") from error
        return memory

    @classmethod
    def create(cls, path: Path, snapshot: "Memory | None" = None) -> Self:
        """A working copy, empty or from a snapshot. It is never opened again, so it needs no journal."""
        path.unlink(missing_ok=True)
        memory = cls(_connect(path))
        if snapshot is None:
            memory._db.executescript(SCHEMA)
        else:
            snapshot._db.backup(memory._db)
        return memory

    def save(self, path: Path) -> None:
        self._db.commit()
        with closing(_connect(path)) as copy:
            self._db.backup(copy)

    def close(self) -> None:
        self._db.close()

    def read(self, key: str) -> list[np.ndarray] | None:
        row = self._db.execute("SELECT labels FROM images WHERE key = ?", (key,)).fetchone()
        return unpack(row[0]) if row else None

    def write(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            labels = pack(entry.labels)
            self._db.execute(
                "INSERT INTO images VALUES (?1, ?2, ?3, ?4) "
                "ON CONFLICT (key) DO UPDATE SET about = ?2, labels = ?3, checksum = ?4",
                (entry.key, json.dumps(entry[1:-1]), labels, zlib.crc32(labels)),
            )

    def keep_only(self, keys: set[str]) -> None:
        self._db.create_function("kept", 1, keys.__contains__)
        self._db.execute("DELETE FROM images WHERE NOT kept(key)")

    def __contains__(self, key: str) -> bool:
        return self._db.execute("SELECT 1 FROM images WHERE key = ?", (key,)).fetchone() is not None

    def __len__(self) -> int:
        return self._db.execute("SELECT count(*) FROM images").fetchone()[0]

    def __iter__(self) -> Iterator[Entry]:
        """Every entry, in the order of the keys, one at a time."""
        for key, about, labels in self._db.execute("SELECT key, about, labels FROM images ORDER BY key"):
            yield Entry._make([key, *json.loads(about), unpack(labels)])

    def fact(self, name: str) -> Any:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def set_facts(self, **facts: Any) -> None:
        self._db.executemany("REPLACE INTO facts VALUES (?, ?)", [(k, json.dumps(v)) for k, v in facts.items()])


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?nolock=1", uri=True)
    connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
    return connection
