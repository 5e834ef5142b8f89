"""A TCP connection between the two sides, which carries named tensors and nothing else.

Threads send and receive as soon as they can. A collective library would wait for the receiver first, and so
pay the link's latency again for every message.
"""

import hmac
import socket
import threading
from contextlib import suppress
from queue import SimpleQueue

from safetensors.torch import load, save
from torch import Tensor

Message = dict[str, Tensor]
Address = tuple[str, int]

_LENGTH_BYTES = 8
_GREETING_SECONDS = 30


class Connection:
    def __init__(self, peer: socket.socket) -> None:
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket = peer
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._incoming: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="edge link out", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="edge link in", daemon=True).start()

    @classmethod
    def dial(cls, address: Address, key: bytes) -> "Connection":
        peer = socket.create_connection(address, _GREETING_SECONDS)
        peer.sendall(key)
        return cls(peer)

    def send(self, message: Message) -> None:
        self._outgoing.put(save({name: tensor.detach().contiguous().cpu() for name, tensor in message.items()}))

    def receive(self) -> Message:
        if (content := self._incoming.get()) is None:
            self._incoming.put(None)
            raise RuntimeError("Connection closed between the edge and the cloud")
        return load(content)

    def close(self) -> None:
        self._outgoing.put(None)
        self._writer.join(_GREETING_SECONDS)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _write(self) -> None:
        with suppress(OSError):  # the reader meets it too, and tells
            while (content := self._outgoing.get()) is not None:
                self._socket.sendall(len(content).to_bytes(_LENGTH_BYTES))
                self._socket.sendall(content)

    def _read(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as stream:
            while size := int.from_bytes(stream.read(_LENGTH_BYTES)):
                if len(content := stream.read(size)) < size:
                    break
                self._incoming.put(content)
        self._incoming.put(None)


class Listener:
    """Listens on one address until the caller who knows the key has come."""

    def __init__(self, host: str, key: bytes) -> None:
        self._server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._key = key
        self.address: Address = host, self._server.getsockname()[1]

    def accept(self) -> Connection:
        with self._server:
            while True:
                peer, _ = self._server.accept()
                peer.settimeout(_GREETING_SECONDS)
                with suppress(OSError):
                    if hmac.compare_digest(peer.recv(len(self._key), socket.MSG_WAITALL), self._key):
                        return Connection(peer)
                peer.close()
