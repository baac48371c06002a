"""Mirrors tables into MySQL or MariaDB."""

from wakeline.connectors.mysql.sink.sink import MySQLSink

__all__ = ["MySQLSink"]
