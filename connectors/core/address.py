"""Parses connection URLs, and prints them without their secrets."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qsl, unquote, urlsplit

from wakeline.connectors.core.errors import SetupError
from wakeline.connectors.core.passwords import PasswordCommand, PasswordFile

_SECRET_PARAMETER = re.compile("pass|secret|token|credential", re.IGNORECASE)
_SECRET_SETTING = r"[\w.-]*(?:pass|pwd|secret|token|credential)[\w.-]*\s*="
_MISPLACED_SECRET = re.compile(rf"[;&?\s]{_SECRET_SETTING}", re.IGNORECASE)
_LOGIN_BEFORE_PATH = re.compile(r"(?:[\w+]+://)?[^/:@]+:[^@]*@")
_NO_EXAMPLE = r"(?!(?:password|true|false)\b|\$\{|\.\.\.)"  # of those that remedies give
_SECRET_IN_TEXT = re.compile(
    rf"(:/+[^\s:/@]*:){_NO_EXAMPLE}\S*(?=@)|(?<![\w.-])({_SECRET_SETTING}){_NO_EXAMPLE}\S+", re.IGNORECASE
)
_PARAMETERS = "Put ? before its first parameter, and & between the others."
_ESCAPE = "Write it as scheme://user:password@host:port/name, with @ / : # ? % in a password percent-encoded."


def without_secrets(text: str) -> str:
    """Hides the password of any URL in `text`, and the value of any setting that is named like a secret."""
    return _SECRET_IN_TEXT.sub(r"\1\2***", text)


def _may_hold_secret(name: str, value: str) -> bool:
    return bool(_SECRET_PARAMETER.search(name)) or name.startswith("sasl.") or "://" in value


@dataclass(frozen=True)
class Address:
    """The parts of a connector's URL. Its `str` and `repr` show no secret."""

    scheme: str
    host: str = ""
    port: int | None = None
    user: str = ""
    password: str = field(default="", repr=False)
    path: str = ""  # all that follows the host, without the first slash: the database
    location: str = ""  # all between :// and ?, if there is no login: a folder, or a bucket and prefix
    parameters: dict[str, str] = field(default_factory=dict, repr=False)
    password_source: PasswordFile | PasswordCommand | None = field(default=None, repr=False)
    target: str = field(default="", repr=False, compare=False)  # the path and the query, just as they were written

    @classmethod
    def parse(cls, url: str) -> Address:
        scheme, separator, rest = url.strip().partition("://")
        if not separator or not re.fullmatch(r"[A-Za-z][\w+.-]*", scheme):
            raise SetupError("The URL has no scheme", _ESCAPE)
        scheme = scheme.lower()
        if scheme in ("file", "delta", "binlog", "iceberg", "duckdb"):  # a path may hold any character
            location, _, query = rest.partition("?")
            if _LOGIN_BEFORE_PATH.match(location) or _MISPLACED_SECRET.search(location):
                raise SetupError(f"The {scheme}:// URL is malformed", "It takes a path, and no login.")
            return cls(scheme, location=unquote(location), parameters=dict(parse_qsl(query)))
        try:
            parts = urlsplit(f"//{rest}")
            port = parts.port
        except ValueError:
            raise SetupError(f"The {scheme}:// URL is malformed", _ESCAPE) from None
        if "@" in parts.path + parts.fragment or ("@" in parts.query and "=" not in parts.query.split("@")[0]):
            raise SetupError(f"The {scheme}:// URL is malformed", _ESCAPE)
        host, path = unquote(parts.hostname or ""), unquote(parts.path)
        login = unquote(parts.username or ""), unquote(parts.password or "")
        parameters = dict(parse_qsl(parts.query))
        # Messages show the user, the host, the path and any wrong parameter, so a secret must not slip into those.
        is_split_at_password = not parts.path and re.search(r"@[\w.-]+(?::[0-9]+\b|/)", parts.query)
        if is_split_at_password or (":" in login[0] and parts.password is None) or re.search(r"[;=&@]", host):
            raise SetupError(f"The {scheme}:// URL is malformed", _ESCAPE)
        shown = [path, *(value for name, value in parameters.items() if not _may_hold_secret(name, value))]
        if scheme not in ("http", "https") and any(map(_MISPLACED_SECRET.search, shown)):
            raise SetupError(f"The {scheme}:// URL is malformed", _PARAMETERS)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return cls(scheme, host, port, *login, path[1:], host + path, parameters, target=target)

    def for_login(self) -> Address:
        """Returns the address with the password as it is now. Call it for each new connection."""
        return replace(self, password=self.password_source.read()) if self.password_source else self

    def scrub(self, text: str) -> str:
        """Returns `text` without this address's secrets, for messages that come from a driver."""
        secrets = [self.password, *(value for name, value in self.parameters.items() if _SECRET_PARAMETER.search(name))]
        for secret in filter(None, secrets):
            # A short password such as `postgres` or `a` is also a word; hiding every one would give it away.
            if len(secret) >= 6 and secret not in (self.user, self.path, self.scheme):
                text = text.replace(secret, "***")
        return text

    def __str__(self) -> str:
        if not self.host:
            return f"{self.scheme}://{self.location}"
        user, port = f"{self.user}@" if self.user else "", f":{self.port}" if self.port else ""
        return f"{self.scheme}://{user}{self.host}{port}/{self.path}"
