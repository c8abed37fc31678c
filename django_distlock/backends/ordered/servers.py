"""Reaching a group of ZooKeeper or etcd servers: their addresses, and retries.

``read_endpoints()`` turns LOCATION and OPTIONS into servers and a login. Its errors
never repeat a value, because a mistyped one may hold a password anywhere. The two
clients report a failed request with the errors here, and the backend decides from
them whether to try again.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote, urlsplit

from django_distlock.conf import BackendConfig, split_location
from django_distlock.utils.clock import monotonic

SEPARATOR = re.compile(r"[\s,;]+")
SCHEME = re.compile(r"([\w+]+)://")
HOST = re.compile(r"[\w.:-]+", re.ASCII)
PATH_PART = re.compile(r"(?!\.\.?$)[\w.:=+~-]+", re.ASCII)
SILENT = "the server did not answer in time"


class TemporaryFailure(Exception):
    """The store gave no answer, though it may on another try."""


class PermanentFailure(Exception):
    """The store cannot be used, and trying again right now would not change that."""


@dataclass(slots=True)
class Retry:
    """The tries at one request, which share a deadline."""

    deadline: float
    #: Whether an earlier try may have reached the store.
    repeated: bool = False
    #: How many tries found no server listening.
    unreachable: int = 0

    def remaining(self) -> float:
        return max(0.0, self.deadline - monotonic())


@dataclass(frozen=True)
class Endpoints:
    """What LOCATION and OPTIONS say, checked."""

    #: Each as ``host:port``.
    servers: tuple[str, ...]
    #: What all keys begin with: empty, or like ``/apps/shop``.
    path: str
    #: What the scheme says of TLS, or ``None`` if there is none.
    secure: bool | None
    #: Both are empty without a login.
    user: str
    password: str = field(repr=False)
    #: OPTIONS, without the two above.
    options: dict[str, Any] = field(repr=False, default_factory=dict)

    def __str__(self) -> str:
        return ",".join(self.servers) + self.path

    def timeout_per_server(self, io_timeout: float) -> float:
        """Return how long to wait for one server, leaving time to try another."""
        return io_timeout / 2 if len(self.servers) > 1 else io_timeout


def read_endpoints(
    config: BackendConfig,
    port: int,
    schemes: Mapping[str, bool],
    option_names: Collection[str],
) -> Endpoints:
    """Read a backend's settings. ``schemes`` says of each whether it means TLS."""
    known = ["user", "password", *option_names]
    try:
        endpoints = _read_location(config, port, schemes)
    except ValueError:
        raise config.error(
            f'LOCATION must list servers, like "10.0.0.1:{port},10.0.0.2:{port}". It'
            " may begin with user:password@ (percent-encode an @ in either) and end in"
            " a /path."
        ) from None
    if unknown := sorted(config.options.keys() - known):
        raise config.error(f"unknown OPTIONS {unknown}. The keys are {known}.")
    options = {k: v for k, v in config.options.items() if v not in (None, "")}
    user = options.pop("user", endpoints.user)
    password = options.pop("password", endpoints.password)
    if not (isinstance(user, str) and isinstance(password, str)):
        raise config.error("user and password must be strings.")
    if bool(user) != bool(password):
        raise config.error("give both a user and a password, or neither.")
    return replace(endpoints, user=user, password=password, options=options)


def _read_location(
    config: BackendConfig, port: int, schemes: Mapping[str, bool]
) -> Endpoints:
    """Read URLs, each of which may have several servers. Raise ``ValueError``."""
    servers = []
    paths = set()
    secure = set()
    logins = set()
    for url in split_location(config.location):
        if not isinstance(url, str):
            raise ValueError
        if scheme := SCHEME.match(url):
            if scheme[1].lower() not in schemes:
                raise config.error(f"LOCATION's scheme must be one of {list(schemes)}.")
            secure.add(schemes[scheme[1].lower()])
            url = url[scheme.end() :]
        # The login is cut off first: urlsplit() would end a password at a / or a #.
        login, _, addresses = url.rpartition("@")
        if "@" in login:
            raise ValueError
        if login:
            user, _, password = login.partition(":")
            logins.add((unquote(user), unquote(password)))
        for address in filter(None, SEPARATOR.split(addresses)):
            server, path = _read_address(address, port)
            servers.append(server)
            if path:
                paths.add(path)
    if not servers:
        raise ValueError
    if max(len(paths), len(secure), len(logins)) > 1:
        raise config.error("LOCATION's servers must agree on scheme, user and path.")
    user, password = next(iter(logins), ("", ""))
    path = next(iter(paths), "")
    unique = tuple(dict.fromkeys(servers))
    return Endpoints(unique, path, next(iter(secure), None), user, password)


def _read_address(address: str, default_port: int) -> tuple[str, str]:
    """Turn ``host[:port][/path]`` into ``host:port`` and the path."""
    url = urlsplit(f"//{address}", allow_fragments=False)
    host = url.hostname or ""
    parts = [part for part in url.path.split("/") if part]
    valid = HOST.fullmatch(host) and all(map(PATH_PART.fullmatch, parts))
    if not valid or url.query or url.port == 0:
        raise ValueError
    if ":" in host:
        host = f"[{host}]"
    path = "".join(f"/{part}" for part in parts)
    return f"{host}:{url.port or default_port}", path
