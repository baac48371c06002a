"""Rows that the sink would not take, set aside in the state store as JSON."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from wakeline.actors.state.store import Store
from wakeline.connectors.positions import Key

FOLDER = "dead-letters"


class DeadLetter(Struct, frozen=True):
    table: str
    key: Key  # empty if the table has none
    row: dict[str, str | None]
    reason: str
    time: float

    @property
    def name(self) -> str:
        """By key, so that a row that is tried again leaves one letter."""
        identity = msgspec.json.encode([self.table, self.key or self.row])
        return f"{FOLDER}/{hashlib.sha256(identity).hexdigest()[:32]}.json"


def set_aside(store: Store, table: str, key: Key, row: dict[str, str | None], reason: str) -> None:
    letter = DeadLetter(table, key, row, reason, time.time())
    store.put(letter.name, msgspec.json.encode(letter))


def read_letters(store: Store) -> Iterator[DeadLetter]:
    for name in store.list(FOLDER):
        if data := store.get(name):
            yield msgspec.json.decode(data, type=DeadLetter)
