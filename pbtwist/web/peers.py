"""Asks Linux which user of this machine is at the other end of a connection."""

import socket
import struct
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

_CREDENTIALS = struct.Struct("iII")  # These are a process id, a user id and a group id.


def peer_user(sock: socket.socket) -> int | None:
    """Return the id of the user who made the peer's socket, or None if that can't be known. It blocks."""
    with suppress(OSError, AttributeError):  # Other systems have neither /proc nor SO_PEERCRED.
        if sock.family == socket.AF_UNIX:
            return _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]
        theirs, ours = (_spellings(*end[:2]) for end in (sock.getpeername(), sock.getsockname()))
        for table in theirs.keys() & ours.keys():
            with suppress(FileNotFoundError), Path("/proc/self/net", table).open() as lines:
                for _, local, remote, _, _, _, _, user, _, inode, *_ in map(str.split, lines):
                    # A socket that its program has closed has no inode, and may be listed as root's.
                    if (local, remote) == (theirs[table], ours[table]) and inode != "0":
                        return int(user)
    return None


def _spellings(host: str, port: int) -> dict[str, str]:
    """Return the address as each of the kernel's tables writes it. Java reaches IPv4 through sockets for IPv6."""
    address = ip_address(host)
    if isinstance(address, IPv6Address) and not address.ipv4_mapped:
        packed = {"tcp6": address.packed}
    else:
        packed = {"tcp": address.packed[-4:], "tcp6": bytes(10) + b"\xff\xff" + address.packed[-4:]}
    return {
        table: "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", data)) + f":{port:04X}"
        for table, data in packed.items()
    }
