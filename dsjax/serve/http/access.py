"""Who may reach the server: the address that it listens on, and the API keys."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException

from dsjax.errors import InputError, require_count


def read_api_keys(flag_values: Sequence[str] | None) -> list[str]:
    """Returns the values of `--api-key`, or else the lines of `DSJAX_API_KEY`, since a key may contain spaces."""
    keys = flag_values or os.environ.get("DSJAX_API_KEY", "").splitlines()
    return list(filter(None, map(str.strip, keys)))


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def create_listener(host: str, port: int, api_keys: Sequence[str]) -> socket.socket:
    """Reserves the port, so that an error is reported before the model is loaded.

    Only a listening socket excludes other sockets with `SO_REUSEADDR`, which a restart needs during TIME_WAIT.
    Connections stay in the backlog until the server runs.
    """
    require_count("--port", port, least=0, most=65535)
    if not (api_keys or is_loopback(host)):
        raise InputError(f"--host {host} is not a loopback address, so it needs --api-key or DSJAX_API_KEY")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
        listener.listen()
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def format_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def authenticate_client(headers: Mapping[str, str], api_keys: Sequence[str]) -> int:
    """Returns the index of the client's key in `api_keys`, or 0 if there are none. Raises `HTTPException` otherwise.

    Without keys, a web page that is open on this machine must not be able to use the server either.
    """
    if api_keys:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(token.encode("latin-1"), key.encode()) for key in api_keys]
        if scheme.lower() != "bearer" or not any(matches):
            raise HTTPException(401, "the API key is missing or wrong")
        return matches.index(True)
    try:
        names = [urlsplit(url).hostname for url in (f"//{headers.get('host')}", headers.get("origin", "//localhost"))]
    except ValueError:
        names = [None]
    if not all(map(is_loopback, names)):
        raise HTTPException(403, "without --api-key, the server answers only to a loopback Host and Origin")
    return 0
