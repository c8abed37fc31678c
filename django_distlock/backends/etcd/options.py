"""etcd's LOCATION and OPTIONS, checked before gRPC sees them."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from django_distlock.backends.ordered.endpoints import Endpoints, read_endpoints
from django_distlock.conf import BackendConfig

PORT = 2379
SCHEMES = {"http": False, "https": True, "etcd": False, "etcds": True}
#: As etcd3 names them, in the order that gRPC takes them.
FILES = ("ca_cert", "cert_key", "cert_cert")


def read_settings(config: BackendConfig) -> Endpoints:
    endpoints = read_endpoints(config, PORT, SCHEMES, [*FILES, "grpc_options"])
    options = endpoints.options
    files = [key for key in FILES if key in options]
    for key in files:
        if not isinstance(options[key], str | os.PathLike):
            raise config.error(f"OPTIONS[{key!r}] must be the path of a PEM file.")
    if ("cert_key" in files) != ("cert_cert" in files):
        raise config.error("OPTIONS must have both cert_cert and cert_key, or neither.")
    if files and endpoints.secure is False:
        raise config.error("LOCATION's scheme and OPTIONS disagree on using TLS.")
    options["grpc_options"] = _grpc_options(config, options.get("grpc_options", ()))
    return endpoints


def _grpc_options(config: BackendConfig, given: Any) -> dict[str, str | int]:
    with suppress(TypeError, ValueError):
        options = dict(given)
        if all(type(k) is str and isinstance(v, str | int) for k, v in options.items()):
            return options
    raise config.error("OPTIONS['grpc_options'] must map names to str or int.")
