"""Which of a machine's addresses its peers can reach."""

import socket

from distrl.runtime.errors import RunError

_ANY_PORT = 9


def address_of(host: str) -> str:
    """An IPv4 address, if it has one."""
    try:
        found = socket.getaddrinfo(host, None)
    except OSError as error:
        raise RunError(f"{socket.gethostname()} finds no address for {host}: {error.strerror}") from None
    return str(min(found, key=lambda it: it[0] != socket.AF_INET)[4][0])


def route_to(host: str) -> str:
    """This machine's address on the way to that host. No packet is sent."""
    address = address_of(host)
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, _ANY_PORT))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise RunError(f"{socket.gethostname()} has no route to {host}: {error.strerror}") from None
