"""Finds a connector by its URL scheme, through the entry points `wakeline.sources` and `wakeline.sinks`."""

from __future__ import annotations

import functools
from importlib.metadata import entry_points
from typing import Any, cast

from wakeline.connectors.errors import SetupError
from wakeline.connectors.sink import Sink, SinkSettings
from wakeline.connectors.source import Source, SourceSettings


def make_source(settings: SourceSettings) -> Source:
    return cast(Source, _connector("source", settings.address.scheme)(settings))


def make_sink(settings: SinkSettings) -> Sink:
    return sink_class(settings.address.scheme)(settings)


def sink_class(scheme: str) -> type[Sink]:
    return cast(type[Sink], _connector("sink", scheme))


@functools.cache
def _connector(role: str, scheme: str) -> Any:
    known = entry_points(group=f"wakeline.{role}s")
    if scheme not in known.names:
        choices = ", ".join(f"{name}://" for name in sorted(known.names))
        raise SetupError(f"There is no {role} for {scheme}://", f"Use one of {choices}.")
    return known[scheme].load()
