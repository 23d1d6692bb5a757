"""Remote workers reach the executor by TLS, where both ends must show the job's certificate."""

import contextlib
import json
import os
import socket
import ssl
import threading

from ._wire import keep_alive

DIAL_SECONDS = 5.0
CHUNK_BYTES = 1 << 20


def _context(pem: str, protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # A key can be loaded only from a file, and this one is on no disk.
    with open(os.memfd_create("key"), "w") as file:
        print(pem, file=file, flush=True)
        context.load_cert_chain(path := f"/proc/self/fd/{file.fileno()}")
        context.load_verify_locations(path)
    return context


def dial(directions: str) -> socket.socket:
    pem, hosts, port = json.loads(directions)
    causes = []
    for host in hosts:
        try:
            with socket.create_connection((host, port), DIAL_SECONDS) as plain:
                keep_alive(plain)
                # The executor may be busy, which is not worth failing for.
                plain.settimeout(None)
                return _context(pem, ssl.PROTOCOL_TLS_CLIENT).wrap_socket(plain)
        except OSError as cause:
            causes.append(f"{host}: {cause}")
    raise SystemExit(
        f"cannot reach the executor on port {port} ({'; '.join(causes)}); "
        "run it on a machine of the cluster"
    )


class Bridge:
    """Joins remote workers to the executor's Unix socket, so the dispatcher knows only one kind."""

    def __init__(self, address: str, pem: str, hosts: list[str]) -> None:
        # Workers import this module too, and have no use for asyncio.
        import asyncio

        is_local = hosts in (["127.0.0.1"], ["::1"])
        if is_local or not socket.has_dualstack_ipv6():
            listener = socket.create_server(
                (hosts[0] if is_local else "", 0),
                family=socket.AF_INET6 if hosts == ["::1"] else socket.AF_INET,
            )
        else:
            listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        self.directions = json.dumps([pem, hosts, listener.getsockname()[1]])
        self._is_closed, self._bell = socket.socketpair()

        async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(CHUNK_BYTES):
                    writer.write(data)
                    await writer.drain()

        async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
                keep_alive(writer.get_extra_info("socket"))
                inner_reader, inner_writer = await asyncio.open_unix_connection(
                    f"\0{address}", limit=CHUNK_BYTES
                )
                await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))

        async def serve() -> None:
            context = _context(pem, ssl.PROTOCOL_TLS_SERVER)
            server = await asyncio.start_server(
                join, sock=listener, ssl=context, limit=CHUNK_BYTES, backlog=socket.SOMAXCONN
            )
            with contextlib.closing(server), self._is_closed:
                self._is_closed.setblocking(False)
                await asyncio.get_running_loop().sock_recv(self._is_closed, 1)

        threading.Thread(
            target=asyncio.run, args=(serve(),), name="weir-bridge", daemon=True
        ).start()

    def close(self) -> None:
        with self._bell:
            self._bell.send(b"!")
