"""Converts JSON values to the text form of their kind, where all formats agree. A value that does not fit raises."""

from __future__ import annotations

import re
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from typing import Any

from wakeline.connectors.core.errors import SetupError
from wakeline.connectors.core.schema import Column, Kind
from wakeline.connectors.formats.decoding.forms import Convert as Convert
from wakeline.connectors.formats.decoding.forms import Form, compiled
from wakeline.connectors.formats.decoding.parsing import MAX_DIGITS, json_text

_ODD_NUMBERS = ("NaN", "Infinity", "-Infinity")
_ZONED = re.compile(r"(Z|:\d\d(\.\d+)?[+-]\d\d(:?\d\d)?)$")
_BARE_ITEM = re.compile(r'(?!null$)[^\s,"\\{}]+', re.IGNORECASE)


@compiled(Form.AS_IT_IS)
def as_it_is(value: Any) -> str:
    """Converts a value by its JSON type, for a column whose type is inferred."""
    match value:
        case str():
            return value
        case bool():
            return "t" if value else "f"
        case int():
            return str(value)
        case Decimal():
            return decimal(value)
    return json_text(value)


def string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("it is not a string")
    return value


@compiled(Form.INTEGER)
def integer(value: Any) -> str:
    if not isinstance(value, int | str):
        raise TypeError("it is not an integer")
    return str(int(value))


@compiled(Form.DECIMAL)
def decimal(value: Any) -> str:
    if value in _ODD_NUMBERS:
        return str(value)
    number = Decimal(value)
    if abs(number.adjusted()) > MAX_DIGITS or not number.is_finite():
        raise ValueError(f"it has more than {MAX_DIGITS} digits")
    return f"{number:f}"


@compiled(Form.FLOAT)
def floating(value: Any) -> str:
    text = repr(float(value))
    return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(text) or text.removesuffix(".0")


@compiled(Form.BOOLEAN)
def boolean(value: Any) -> str:
    return {True: "t", False: "f"}[value]


def hexed(data: bytes) -> str:
    return "\\x" + data.hex()


def moment(when: datetime) -> str:
    text = when.replace(tzinfo=None).isoformat(" ")
    return text.rstrip("0") if when.microsecond else text


def instant(value: Any, zone: tzinfo | None = UTC, takes_earlier: bool = False) -> str:
    """Converts a timestamp to UTC. One that Python's calendar cannot hold is passed on for the sink to judge."""
    try:
        when = datetime.fromisoformat(string(value))
        if not (when.tzinfo or zone):
            remedy = "Add the zone of the machine that wrote the messages to source.url, as in zone=UTC."
            raise SetupError("A TIMESTAMP value does not say its time zone", remedy)
        if not when.tzinfo:
            when = when.replace(tzinfo=zone)
            if not takes_earlier and when.timestamp() < when.replace(fold=1).timestamp():
                raise SetupError(
                    f"A TIMESTAMP value lies in an hour that {zone} repeats, so it stands for two instants",
                    "Have the messages written in UTC. To take the first, add repeated_hour=earlier to source.url.",
                )
        return moment(when.astimezone(UTC)) + "+00"
    except (ValueError, OverflowError):
        if value.endswith("infinity") or _ZONED.search(value):
            return str(value.replace("T", " ").replace("Z", "+00"))
        return f"{value}+00"


def instant_in(zone: tzinfo | None, takes_earlier: bool = False) -> Convert:
    """Returns the converter of timestamps that are in this zone unless they name one."""
    return compiled(Form.INSTANT, zone is UTC)(lambda value: instant(value, zone, takes_earlier))


def array(item: Convert) -> Convert:
    def convert(values: Any) -> str:
        if not isinstance(values, list):
            return string(values)
        return "{" + ",".join(map(element, values)) + "}"

    def element(value: Any) -> str:
        if value is None:
            return "NULL"
        text = item(value)
        return text if _BARE_ITEM.fullmatch(text) else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'

    return convert


def plain(column: Column) -> Convert:
    """Returns the converter for values that are numbers, or text as SQL writes it."""
    match column.kind:
        case Kind.BOOLEAN:
            return boolean
        case Kind.INTEGER | Kind.YEAR:
            return integer
        case Kind.DECIMAL:
            return decimal
        case Kind.FLOAT | Kind.DOUBLE:
            return floating
        case Kind.INSTANT:
            return instant_in(UTC)
        case Kind.DATETIME:
            return compiled(Form.DATETIME)(lambda value: string(value).replace("T", " "))
    return as_it_is
