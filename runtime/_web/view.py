"""Builds the JSON that the status page polls. Its size does not grow with the number of tables."""

from __future__ import annotations

import time
from collections import Counter

import msgspec
from msgspec import structs

from wakeline._web.history import StatusHistory
from wakeline.actors.state.status import Status
from wakeline.connectors.core.address import Address

_MOST_TABLES = 100
_MOST_TROUBLES = 5


def end(url: str) -> dict[str, str]:
    """Describes a source or a sink, without its login and without a webhook's path, which may be a secret."""
    address = Address.parse(url)
    server = f"{address.host}:{address.port}" if address.port else address.host
    path = "" if address.scheme in ("http", "https") else address.path
    return {"scheme": address.scheme, "place": f"{server}/{path}".rstrip("/") if server else address.location}


def summary(status: Status) -> dict[str, object]:
    """Describes a pipeline as far as the list of all pipelines does."""
    trouble = status.trouble
    return {
        "name": status.name,
        "state": status.state,
        "trouble": trouble and trouble.summary,
        "is_trouble_passing": bool(trouble and trouble.is_passing),
        "lag_seconds": status.lag_seconds,
        "log_retained_bytes": status.log_retained_bytes,
        "phases": Counter("retrying" if table.is_retrying else table.phase for table in status.tables.values()),
        "percent_loaded": status.percent_loaded,
        "dead_letters": sum(table.dead_letters for table in status.tables.values()),
    }


def view(status: Status, history: StatusHistory, find: str, since: float, **facts: object) -> bytes:
    """Encodes the status, with the most urgent tables whose name contains `find`, and the samples after `since`."""
    tables, paces, find = status.tables, history.paces, find.strip().casefold()
    found = structs.replace(status, tables={name: table for name, table in tables.items() if find in name.casefold()})
    troubled = [
        name
        for name, table in tables.items()
        if table.error or table.waiting_for or table.waiting_for_spark or table.dead_letters
    ]
    troubled.sort(key=lambda name: not tables[name].error)
    verify = status.verify
    differing = set(verify.differing if verify else ())
    seconds_left = _seconds_left(status.rows_left, history.pace)

    def row(name: str) -> dict[str, object]:
        table = tables[name]
        left = _seconds_left(table.rows_left, paces.get(name, 0))
        if table.phase == "loading":  # it will get the readers of those that end sooner
            left = left and min(left, seconds_left or left)
        derived = {"rows_read": table.rows_read, "rows_left": table.rows_left, "is_being_read": table.is_being_read}
        return {
            "name": name,
            "seconds_left": left,
            "is_retrying": table.is_retrying,
            "differs": name in differing,
            **derived,
            **structs.asdict(table),
        }

    return msgspec.json.encode(
        {
            **structs.asdict(status),
            **summary(status),
            **facts,
            "verify": verify and {"time": verify.time, "equal": verify.equal, "text": verify.describe()},
            "now": time.time(),
            "tables": [row(name) for name in found.most_urgent(_MOST_TABLES)],
            "tables_found": len(found.tables),
            "troubled": [row(name) for name in troubled[:_MOST_TROUBLES]],
            "troubled_count": len(troubled),
            "rows_loaded": sum(table.rows_loaded for table in tables.values()),
            "seconds_left": seconds_left,
            "changes_applied": sum(table.changes_applied for table in tables.values()),
            "samples": [sample for sample in history.samples if sample.time > since],
            "events": history.events,
        }
    )


def _seconds_left(rows: int | None, pace: float) -> float | None:
    return rows / pace if rows and pace else None
