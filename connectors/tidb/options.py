"""The parameters of a tidb:// URL. Those that are not named here are MySQL's."""

from __future__ import annotations

from dataclasses import dataclass, replace

from wakeline.connectors.core.address import Address
from wakeline.connectors.core.errors import SetupError
from wakeline.connectors.core.schema import Kind, Table
from wakeline.connectors.formats.decoding import options as messages
from wakeline.connectors.toolkit.changefeed.sink_uri import parse_feed_url

_OF_MESSAGES = ("format", "zone")


@dataclass(frozen=True)
class Options:
    address: Address  # for the driver
    feed: Address | None  # where TiCDC writes
    messages: messages.Options
    has_zone: bool

    @classmethod
    def of(cls, address: Address) -> Options:
        given = address.parameters
        feed = parse_feed_url(given["feed"]) if "feed" in given else None
        own = replace(address, parameters={name: given[name] for name in _OF_MESSAGES if name in given})
        # The source reads a timestamp of a repeated hour again from its table.
        chosen = messages.Options.parse(own, defaults={"format": "canal-json", "repeated_hour": "earlier"})
        chosen.time_zone()
        formats = ["canal-json"] + ["ticdc-open"] * (not feed or feed.scheme == "kafka")
        if chosen.format not in formats:
            raise SetupError(f"In the tidb:// URL, format cannot be {chosen.format!r}", f"Give {' or '.join(formats)}.")
        rest = {name: value for name, value in given.items() if name not in ("feed", *_OF_MESSAGES)}
        address = replace(address, port=address.port or 4000, parameters=rest)
        return cls(address, feed, chosen, "zone" in given)

    def require_zone(self, table: Table) -> None:
        """Raises SetupError if the table has a TIMESTAMP and the URL names no zone. TiCDC writes it in local time."""
        if not self.has_zone and (name := next((c.name for c in table.columns if c.kind == Kind.INSTANT), None)):
            raise SetupError(
                f"TiCDC writes the timestamp column {name} of {table.id} in a time zone that source.url does not name",
                "Add TiCDC's --tz to it, as in zone=UTC. Without that flag TiCDC has the zone of its machines.",
            )

    def require_feed(self) -> Address:
        if not self.feed:
            remedy = "Add feed=kafka://HOST/TOPIC or feed=file:///PATH to it. `--until loaded` copies without one."
            raise SetupError("The tidb:// URL does not say where TiCDC writes", remedy)
        return self.feed
