"""Parsing of database URLs. Error messages omit the URL and its option values, which may contain a password."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from treegen.errors import FileError, OptionError

DIALECT_BY_SCHEME = {
    "sqlite": "sqlite",
    "duckdb": "duckdb",
    "postgresql": "postgres",
    "postgres": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "spark": "spark",
    "sc": "spark",
    "chdb": "clickhouse",
    "trino": "trino",
}
_AMBIGUOUS_URL_MESSAGE = (
    "The URL is ambiguous. In a user name or password, write @ as %40, / as %2F, ? as %3F and # as %23."
)
_TRUE_VALUES = ("true", "1", "yes", "on")
_FALSE_VALUES = ("false", "0", "no", "off")


def _parse_bool(text: str) -> bool:
    if text.lower() not in _TRUE_VALUES + _FALSE_VALUES:
        raise ValueError
    return text.lower() in _TRUE_VALUES


def _parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def _parse_nonempty(text: str) -> str:
    if not text:
        raise ValueError
    return text


_EXPECTED_VALUES: dict[Callable[[str], Any], str] = {
    _parse_bool: "true or false",
    _parse_positive_int: "a positive integer",
    _parse_nonempty: "a non-empty value",
}
# A MySQL URL takes PyMySQL's options. They need parsing, because PyMySQL treats any text, even "false", as true.
_MYSQL_OPTION_PARSERS: dict[str, Callable[[str], Any]] = {
    "autocommit": _parse_bool,
    "bind_address": _parse_nonempty,
    "charset": _parse_nonempty,
    "collation": _parse_nonempty,
    "connect_timeout": _parse_positive_int,
    "init_command": _parse_nonempty,
    "local_infile": _parse_bool,
    "max_allowed_packet": _parse_positive_int,
    "program_name": _parse_nonempty,
    "read_default_file": _parse_nonempty,
    "read_default_group": _parse_nonempty,
    "read_timeout": _parse_positive_int,
    "sql_mode": _parse_nonempty,
    "ssl_ca": _parse_nonempty,
    "ssl_cert": _parse_nonempty,
    "ssl_disabled": _parse_bool,
    "ssl_key": _parse_nonempty,
    "ssl_key_password": _parse_nonempty,
    "ssl_verify_cert": _parse_bool,
    "ssl_verify_identity": _parse_bool,
    "unix_socket": _parse_nonempty,
    "write_timeout": _parse_positive_int,
}


@dataclass(frozen=True)
class DatabaseUrl:
    scheme: str
    location: str = field(repr=False)  # The text after "://".

    @staticmethod
    def parse(url: str) -> DatabaseUrl:
        """Parse `url`, ignoring a SQLAlchemy-style `+driver` suffix on its scheme."""
        match = re.fullmatch(r"([a-z]+)(?:\+\w+)?://(.*)", url, re.DOTALL)
        if match is None or match[1] not in DIALECT_BY_SCHEME:
            raise OptionError(
                f"--db takes a URL, such as sqlite:///shop.db. "
                f"It starts with one of {', '.join(f'{name}://' for name in DIALECT_BY_SCHEME)}. "
                "For any other engine, `emit --tests` writes a query to run there."
            )
        parsed = DatabaseUrl(match[1], match[2])
        before_options = parsed.location.partition("?")[0]
        if parsed.dialect in ("postgres", "mysql", "trino") and not re.fullmatch(r"([^@/]*@)?[^@]*", before_options):
            raise OptionError(_AMBIGUOUS_URL_MESSAGE)
        return parsed

    @property
    def dialect(self) -> str:
        return DIALECT_BY_SCHEME[self.scheme]

    @property
    def secrets(self) -> tuple[str, ...]:
        """The strings to redact from driver errors: each password, and its fragments between URL delimiters."""
        passwords = re.findall(r"(?i)(?:password|token|secret)=([^&;]*)", self.location)
        if "@" in self.location:
            passwords.append(self.location.rpartition("@")[0].partition(":")[2])
        fragments = [part for password in passwords for part in re.split("[?#/:@]", password) if len(part) > 2]
        return (*passwords, *map(unquote, passwords), *fragments)

    @property
    def candidate_paths(self) -> list[Path]:
        """The files that the URL may name. Three slashes precede a relative path, and four an absolute path."""
        name = unquote(self.location).removeprefix("/")
        if self.dialect not in ("sqlite", "duckdb", "clickhouse") or name in ("", ":memory:"):
            return []
        return [Path(name), Path("/", name)]

    def find_existing_path(self) -> Path | None:
        """Return the path of the database file, or None for an in-memory database."""
        for path in self.candidate_paths:
            if path.exists():
                return path
        if self.candidate_paths:
            raise FileError(f"There is no database file {str(self.candidate_paths[0]).rpartition('@')[2]}.")
        return None

    def to_postgres_uri(self) -> str:
        return f"postgresql://{self.location}"

    def to_spark_address(self) -> str | None:
        """Return the address of a Spark Connect server or cluster master, or None for local mode."""
        address = f"{self.scheme}://{self.location}"
        if self.scheme == "spark" and urlsplit(address).hostname in (None, "local"):
            return None
        return address

    def to_trino_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `trino.dbapi.connect`, and `password`. With one, the scheme is HTTPS."""
        try:
            parts = urlsplit(f"trino://{self.location}")
            port = parts.port
        except ValueError:
            raise OptionError(f"The URL's host or port cannot be parsed. {_AMBIGUOUS_URL_MESSAGE}") from None
        if parts.fragment or parts.query not in ("", "http_scheme=https") or not parts.hostname:
            raise OptionError("A Trino URL is trino://user:password@host:port/catalog/schema, and ?http_scheme=https.")
        catalog, _, schema = parts.path[1:].partition("/")
        is_secure = bool(parts.password or parts.query or port == 443)
        return {
            "host": parts.hostname,
            "port": port or (443 if is_secure else 8080),
            "http_scheme": "https" if is_secure else "http",
            "user": unquote(parts.username or "treegen"),
            "password": unquote(parts.password or ""),
            "catalog": unquote(catalog) or None,
            "schema": unquote(schema) or None,
        }

    def to_mysql_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for `pymysql.connect`, converted to the types that it expects."""
        try:
            parts = urlsplit(f"mysql://{self.location}")
            port = parts.port
        except ValueError:
            raise OptionError(f"The URL's host or port cannot be parsed. {_AMBIGUOUS_URL_MESSAGE}") from None
        if parts.fragment:
            raise OptionError(_AMBIGUOUS_URL_MESSAGE)
        arguments: dict[str, Any] = {
            "host": parts.hostname,
            "port": port,
            "user": unquote(parts.username or ""),
            "password": unquote(parts.password or "").encode(),
            "database": unquote(parts.path[1:]) or None,
        }
        for name, text in parse_qsl(parts.query, keep_blank_values=True):
            if name not in _MYSQL_OPTION_PARSERS:
                if "@" in parts.query:  # The name may be the end of a password.
                    raise OptionError(_AMBIGUOUS_URL_MESSAGE)
                raise OptionError(f"A MySQL URL has no option {name!r}. It takes {', '.join(_MYSQL_OPTION_PARSERS)}.")
            if name in arguments:
                raise OptionError(f"The URL sets {name} twice.")
            parser = _MYSQL_OPTION_PARSERS[name]
            try:
                arguments[name] = parser(text)
            except ValueError:
                raise OptionError(f"In the URL, {name} takes {_EXPECTED_VALUES[parser]}.") from None
        return arguments
