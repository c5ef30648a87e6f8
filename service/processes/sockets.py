"""The port. Each worker listens on its own socket, and the kernel spreads connections among them."""

import errno
import socket

from ctrserve.common.errors import UserError


def _create_socket(host: str, port: int) -> tuple[socket.socket, tuple[object, ...]]:
    family, socket_type, protocol, _, address = socket.getaddrinfo(
        host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
    )[0]
    new_socket = socket.socket(family, socket_type, protocol)
    new_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return new_socket, address


def reserve_port(host: str, port: int) -> socket.socket:
    """Reserve the port for this server's workers, and fail if another server has it.

    The socket refuses connections, and only a socket with SO_REUSEPORT can bind beside it.
    """
    try:
        reserved_socket, address = _create_socket(host, port)
    except (OSError, UnicodeError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port}: {error}") from error
    try:
        if port > 65_535:
            raise OSError(errno.EINVAL, "a port is at most 65535")
        reserved_socket.bind(address)
        if not port:  # `shutdown` would release a port that the kernel has selected
            with reserved_socket:
                port = reserved_socket.getsockname()[1]
            return reserve_port(host, port)
        # Linux lets sockets with SO_REUSEADDR share a port until one of them has listened.
        reserved_socket.listen()
    except OSError as error:
        reserved_socket.close()
        hint = "; stop what uses it, or choose another --port" * (error.errno == errno.EADDRINUSE)
        raise UserError(f"cannot listen on {host}:{port}: {error.strerror}{hint}") from error
    reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    reserved_socket.shutdown(socket.SHUT_RD)
    return reserved_socket


def bind_worker_socket(host: str, port: int) -> socket.socket:
    listener, address = _create_socket(host, port)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    listener.bind(address)
    return listener
