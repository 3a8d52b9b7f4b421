"""Telling this machine's own addresses from others."""

import ipaddress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def may_use_proxy(url: str) -> bool:
    """A company's proxy would take a loopback address for its own."""
    return not is_loopback(urlsplit(url).hostname or "")
