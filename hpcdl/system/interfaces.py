"""The addresses at which this host might be reached."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct
from pathlib import Path

from hpcdl.common import settings
from hpcdl.common.errors import InitError

LOOPBACK = "127.0.0.1"
_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_UP = 0x8913, 0x8915, 1
_REQUEST = struct.Struct("16sH2x4s16x")  # struct ifreq, holding flags or a sockaddr_in


def candidates() -> dict[str, str]:
    """The IPv4 address of each interface that may be used, the best first."""
    found = ipv4_addresses()
    named = [name.strip() for name in settings.NETWORK_INTERFACES.get().split(",") if name.strip()]
    if named:
        chosen = [name for name in named if name in found]
    else:
        outward = (name for name in found if not _is_loopback(found[name]))
        chosen = sorted(outward, key=_speed, reverse=True)
    if not chosen:
        lack = f"interface named {' or '.join(named)}" if named else "interface to other hosts"
        raise InitError(
            f"{socket.gethostname()} has no {lack} with an IPv4 address. It has {describe(found)}"
        )
    return {name: found[name] for name in chosen}


def describe(interfaces: dict[str, str]) -> str:
    return ", ".join(f"{name} ({address})" for name, address in interfaces.items())


def ipv4_addresses() -> dict[str, str]:
    """Of each interface that is up and has one."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = _REQUEST.pack(os.fsencode(name), 0, b"")
            with contextlib.suppress(OSError):  # it has no address
                flags = _REQUEST.unpack(fcntl.ioctl(probe, _SIOCGIFFLAGS, request))[1]
                address = _REQUEST.unpack(fcntl.ioctl(probe, _SIOCGIFADDR, request))[2]
                if flags & _IFF_UP:
                    found[name] = socket.inet_ntoa(address)
    return found


def _is_loopback(address: str) -> bool:
    return address.startswith("127.")


def _speed(name: str) -> int:
    try:
        return int(Path("/sys/class/net", name, "speed").read_text())
    except (OSError, ValueError):
        return 0
