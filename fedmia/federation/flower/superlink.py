"""Runs Flower's SuperLink so that, on Linux, only its owner's processes can connect.

Usage: python -m fedmia.federation.flower.superlink [OPTIONS OF flower-superlink]

Flower's open distribution has no authentication on the Control API, which executes submitted apps.
"""

import asyncio
import os
import socket
import sys
from functools import partial
from pathlib import Path

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

Endpoint = tuple[str, int]
_TCP_ESTABLISHED = "01"


def get_peer_uid(peer: Endpoint, server: Endpoint) -> int | None:
    """Return the user ID that owns the client socket of a loopback connection, if it is open."""
    # A closed socket is listed with user ID 0, so the state must match too.
    expected_fields = [_format_endpoint(peer), _format_endpoint(server), _TCP_ESTABLISHED]
    with Path("/proc/net/tcp").open() as socket_table:
        for fields in map(str.split, socket_table):
            if fields[1:4] == expected_fields:
                return int(fields[7])
    return None


def _format_endpoint(endpoint: Endpoint) -> str:
    host, port = endpoint
    return f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"


class OwnerOnlyProtocol(H11Protocol):
    """Aborts another user's connection before any request is read."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        peer = transport.get_extra_info("peername")
        if not peer or get_peer_uid(peer, transport.get_extra_info("sockname")) != os.geteuid():
            transport.abort()


def main() -> None:
    """Run `flower-superlink` with this process's command-line arguments."""
    from flwr.superlink.cli import flower_superlink

    if sys.platform == "linux":
        # Flower has no option for the server's protocol class.
        uvicorn.run = partial(uvicorn.run, http=OwnerOnlyProtocol)
    flower_superlink()


if __name__ == "__main__":
    main()
