"""Where the servers' character sets differ from Python's codecs."""

CODECS = {"latin1": "cp1252", "ascii": "ascii"}
DIFFERENCES: dict[str, str] = {}
UNASSIGNED: dict[str, str] = {}
