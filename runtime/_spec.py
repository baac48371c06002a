"""The spec: every key, its type and its default."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from wakeline.connectors.address import Address
from wakeline.connectors.errors import SetupError

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{unit}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for unit, base in (("b", 1000), ("ib", 1024))
}


def _quantity(units: dict[str, float] | dict[str, int], example: str) -> Callable[[object], object]:
    def parse(value: object) -> object:
        if not isinstance(value, str):
            return value
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", value.lower())
        if not match or match[2] not in units:
            raise ValueError(f"must be a number with a unit, such as {example}")
        amount = float(match[1]) * units[match[2]]
        return amount if units is _SECONDS else int(amount)

    return parse


def _url(url: str) -> str:
    try:
        Address.parse(url)
    except SetupError as error:
        raise ValueError(f"is no URL. {error.remedy}") from None
    return url.strip()


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,48}", name):
        raise ValueError("must be up to 48 letters, digits, - and _")
    return name


def _auto(value: object) -> object:
    return None if isinstance(value, str) and value.strip().lower() == "auto" else value


def _word(value: object) -> object:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else str(value) if isinstance(value, int | float) else value


_Word, _Auto = BeforeValidator(_word), BeforeValidator(_auto)
_Url = Annotated[str, AfterValidator(_url), Field(repr=False)]
_Seconds = Annotated[float, BeforeValidator(_quantity(_SECONDS, "500ms, 5s or 2m")), Field(ge=0, le=86_400)]
_Count = Annotated[int, Field(gt=0, lt=2**32)]
_Few = Annotated[int, Field(gt=0, le=256)]
_Names = Annotated[list[str], BeforeValidator(_listed)]
_Settings = dict[str, Annotated[str, BeforeValidator(_text)]]


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, defer_build=True)


class SourceOptions(_Options):
    """The `source` section of a spec."""

    url: _Url
    tables: _Names = []
    exclude: _Names = []
    keys: dict[str, Annotated[_Names, Field(min_length=1)]] = {}
    split_rows: Annotated[_Count | None, _Auto] = None
    max_rows_per_second: _Count | None = None
    signal_table: str | None = None
    slot: str | None = None
    publication: str | None = None
    server_id: Annotated[_Count | None, _Auto] = None


class SinkOptions(_Options):
    """The `sink` section of a spec."""

    url: _Url
    mode: Annotated[Literal["mirror"], _Word] = "mirror"
    deletes: Annotated[Literal["apply", "soft", "ignore"], _Word] = "apply"
    existing: Annotated[Literal["fail", "replace", "merge"], _Word] = "fail"
    create: Annotated[Literal["tables", "never"], _Word] = "tables"
    triggers: Annotated[Literal["skip", "fire"], _Word] = "skip"
    commit_interval: Annotated[_Seconds | None, _Auto] = None
    options: _Settings = Field(default={}, repr=False)


class RayOptions(_Options):
    """`pipeline.ray` in a spec."""

    address: str | None = None


class SparkOptions(_Options):
    """`pipeline.spark` in a spec."""

    enabled: bool = True
    min_rows: Annotated[int, Field(ge=0)] = 10_000
    executors: Annotated[_Few | None, _Auto] = None
    conf: _Settings = Field(default={}, repr=False)


class PipelineOptions(_Options):
    name: Annotated[str, BeforeValidator(_text), AfterValidator(_name)] | None = None
    state: str | None = None
    parallelism: Annotated[_Few | None, _Auto] = None
    writers: _Few = 1
    exactly_once: bool = True
    checkpoint_interval: Annotated[_Seconds, Field(ge=0.1)] = 5
    schema_change: Annotated[Literal["evolve", "lenient", "try_evolve", "ignore", "exception"], _Word] = "evolve"
    on_bad_row: Annotated[Literal["fail", "dead_letter"], _Word] = "fail"
    spool_limit: Annotated[int, BeforeValidator(_quantity(_BYTES, "500MB or 10GB")), Field(ge=10**6)] = 10**10
    ray: RayOptions = Field(default_factory=RayOptions)
    spark: SparkOptions = Field(default_factory=SparkOptions)


class Spec(_Options):
    source: SourceOptions
    sink: SinkOptions
    pipeline: PipelineOptions = Field(default_factory=PipelineOptions)
