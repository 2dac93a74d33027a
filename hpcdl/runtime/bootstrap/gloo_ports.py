"""Shuts a port that another library keeps open in this process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct

_SO_ATTACH_FILTER = 26
_DROP_EVERY_PACKET = struct.pack("HBBI", 0x06, 0, 0, 0)  # classic BPF: ret #0


def own_sockets() -> set[tuple[int, str]]:
    """Each descriptor with the name of its socket, since descriptors are reused."""
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed meanwhile
            if (name := os.readlink(f"/proc/self/fd/{number}")).startswith("socket:"):
                found.add((int(number), name))
    return found


def ignore_callers(descriptor: int, address: str) -> None:
    """If it listens at `address`. It stays open, as its owner would fail on a closed one."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as server:
        is_listening = server.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if is_listening and server.getsockname()[:1] == (address,):
            code = ctypes.create_string_buffer(_DROP_EVERY_PACKET)
            program = struct.pack("HP", 1, ctypes.addressof(code))
            server.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
