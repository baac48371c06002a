"""`dead-letters`: shows the rows that were set aside, and has their keys read again."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from wakeline import _mailbox
from wakeline._definition import Definition
from wakeline._job import Job
from wakeline.actors.state.dead_letters import DeadLetter, read_letters


def lines(definition: Definition) -> Iterator[str]:
    return (msgspec.json.encode(letter).decode() for letter in read_letters(definition.open_store()))


def replay(definition: Definition) -> tuple[int, int]:
    """Returns how many letters are gone and how many are left. A row that is refused again gets a newer letter."""
    store = definition.open_store()
    by_table: dict[str, list[DeadLetter]] = {}
    for letter in read_letters(store):
        by_table.setdefault(letter.table, []).append(letter)
    for table, letters in by_table.items():
        _mailbox.send(store, _mailbox.read_again(table, [letter.key for letter in letters]))
    if by_table:
        Job(definition).wait()
    old = [letter for letters in by_table.values() for letter in letters]
    mended = [letter for letter in old if store.get(letter.name) == msgspec.json.encode(letter)]
    for letter in mended:
        store.delete(letter.name)
    return len(mended), len(old) - len(mended)
