"""The URL parameters that say how change messages are read."""

from __future__ import annotations

import zoneinfo
from datetime import UTC, tzinfo
from typing import Literal

from wakeline.connectors.core.errors import SetupError
from wakeline.connectors.core.options import ConnectorOptions

Format = Literal["debezium-json", "canal-json", "ticdc-open", "cockroach-json"]


class Options(ConnectorOptions, frozen=True):
    format: Format = "debezium-json"
    order: Literal["auto", "commit", "arrival"] = "auto"
    complete: bool = False  # whether the input has ended, so that no more will be written
    table: str = ""  # the schema.table of messages that name none
    types: str = ""  # the URL of a database whose catalog gives the column types
    zone: str = "UTC"  # the time zone of MySQL's TIMESTAMP values; empty if it is unknown
    repeated_hour: Literal["fail", "earlier"] = "fail"  # for a TIMESTAMP that stands for two instants in that zone
    gaps: Literal["fail", "accept"] = "fail"  # what to do when rows have changed in a way that no message describes
    keyless: str = ""  # globs on the tables that have no key, joined by commas
    feeds: Literal["folders", "files"] = "folders"  # the unit that is read in order, and may grow at its end
    skip: str = ""  # the records to skip, as TOPIC/PARTITION/OFFSET, joined by commas

    def time_zone(self) -> tzinfo | None:
        if not self.zone:
            return None
        try:
            return UTC if self.zone == "UTC" else zoneinfo.ZoneInfo(self.zone)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise SetupError(f"There is no time zone {self.zone[:40]!r}", "Give one such as Europe/Paris.") from None
