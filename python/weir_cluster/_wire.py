"""What an executor and its workers say to each other."""

import pickle
import socket
import struct
from typing import Any

import cloudpickle

#: A worker has two connections. Calls and results go over one; over the other, calls are taken
#: back.
CALLS, CONTROL = 0, 1
#: The worker's grant and the kind of connection.
HELLO = struct.Struct("<QB")
#: The call's number, and the sizes of its pickled function and arguments. A worker's first call
#: prepares it.
CALL = struct.Struct("<QQQ")
#: Whether the call raised, how many seconds it took, and the size of its pickled result.
RESULT = struct.Struct("<?dQ")
#: From the executor, the last call to skip. From the worker, the last that it had begun.
NUMBER = struct.Struct("<Q")

#: The variable that tells a worker how to reach the executor from afar. Only its own user can read
#: it.
DIRECTIONS = "WEIR_EXECUTOR"

_CREDENTIALS = struct.Struct("iII")


class Pickled(list[bytes]):
    """A pickle in pieces.

    Large `bytes` in the value are pieces of their own, and are not copied.
    """

    def __init__(self, value: object) -> None:
        cloudpickle.Pickler(self).dump(value)
        self.size = sum(map(len, self))

    def write(self, piece: bytes | bytearray | pickle.PickleBuffer) -> None:
        # What can change is copied, so that the pickle stays as the value was.
        self.append(
            piece
            if isinstance(piece, bytes)
            else bytes(piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece)
        )


def keep_alive(stream: Any) -> None:
    """Sends small messages at once, and notices within 15 minutes that the peer has gone."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in [
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 30),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_KEEPCNT, 87),
    ]:
        stream.setsockopt(socket.IPPROTO_TCP, option, value)


def widen(stream: socket.socket) -> None:
    """Lets a large call or result go in few writes, as far as the kernel allows."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 << 20)


def peer_uid(stream: socket.socket) -> int:
    """The user at the other end, as the kernel knows them."""
    return int(
        _CREDENTIALS.unpack(
            stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )[1]
    )
