"""Who may call the server: the holder of its token, or without one a local program."""

import hashlib
import hmac
import os
import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from foveate.errors import FoveateError

LOOPBACK_ADDRESS = "127.0.0.1"
TOKEN_VARIABLE = "FOVEATE_TOKEN"


def resolve_token(host: str, token: str | None) -> str | None:
    """Return `token`, or else the environment's. Any `host` but loopback requires one."""
    if token is None:
        token = os.environ.get(TOKEN_VARIABLE) or None
    if token is None and not is_loopback(host):
        remedy = f"Set {TOKEN_VARIABLE} or pass --token-file, or omit --host"
        raise FoveateError(f"--host {host}", "is not loopback, so it requires a token", remedy)
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        cause = "is empty, or has a space or a character beyond ASCII"
        raise FoveateError("the token", cause, "Generate one with: openssl rand -hex 32")
    return token


def is_loopback(host: str) -> bool:
    """Return whether `host` is loopback by its spelling. DNS is not trusted."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_loopback_authority(host_header: str) -> bool:
    """Return whether a Host header names loopback. After DNS rebinding it names the website."""
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def is_same_origin(origin_header: str | None, host_header: str) -> bool:
    """Return False for a request from another website. Only browsers send an Origin header."""
    return origin_header in (None, f"http://{host_header}", f"https://{host_header}")


def has_bearer_token(authorization_header: str, token: str) -> bool:
    """Compare in constant time. The digests have one length, so the token's is not revealed."""
    scheme, _, credentials = authorization_header.partition(" ")
    digests = (hashlib.sha256(text.encode()).digest() for text in (credentials.strip(), token))
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"
