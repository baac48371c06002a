"""Mirrors tables into PostgreSQL, with their progress in the same transaction."""

from wakeline.connectors.postgres.sink.sink import PostgresSink

__all__ = ["PostgresSink"]
