"""Telling systemd how a foreground deployment is doing."""

import os
import socket
from contextlib import suppress

NOTIFY_VARIABLE = "NOTIFY_SOCKET"


def under_systemd() -> bool:
    return bool(os.environ.get(NOTIFY_VARIABLE))


def notify(*assignments: str) -> None:
    """Send lines such as `READY=1`. Without a service manager it does nothing."""
    if not under_systemd():
        return
    address = os.environ[NOTIFY_VARIABLE]
    if address.startswith("@"):  # the abstract namespace
        address = "\0" + address[1:]
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.sendto("\n".join(assignments).encode(errors="replace"), address)
