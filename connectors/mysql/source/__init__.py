"""MySQL and MariaDB as a source: lock-free scans, and the binlog."""

from wakeline.connectors.mysql.source.source import MySQLSource

__all__ = ["MySQLSource"]
