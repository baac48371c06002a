"""PostgreSQL as a source: scans through COPY, and changes through a logical replication slot and pgoutput."""

from wakeline.connectors.postgres.source.source import PostgresSource

__all__ = ["PostgresSource"]
