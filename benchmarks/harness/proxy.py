"""A TLS proxy on loopback that delays and counts requests: `proxy UPSTREAM_PORT CERT KEY`.

It prints its port, and then its totals for each line that it reads. It takes only requests without
a body. Clients wait for a reply before they reuse a connection, so replies need no parsing: all
bytes that come back, headers included, belong to the connection's last request.
"""

import asyncio
import json
import ssl
import sys
import time
from collections import Counter
from contextlib import closing, suppress

DELAY = 0.030
TOTALS = ("requests", "bytes", "data_requests", "data_bytes", "proxy_cpu")
"""Data is what lies under `shards/`, so a peer has none."""
_CHUNK = 2**20


class _Connection:
    def __init__(self, totals: Counter[str]) -> None:
        self._totals, self._is_data = totals, False

    async def requests(self, client: asyncio.StreamReader, server: asyncio.StreamWriter) -> None:
        with closing(server), suppress(OSError, asyncio.IncompleteReadError):
            while True:
                head = await client.readuntil(b"\r\n\r\n")
                self._is_data = b"/shards/" in head.partition(b"\r\n")[0]
                self._totals.update(requests=1, data_requests=int(self._is_data))
                await asyncio.sleep(DELAY)
                server.write(head)

    async def replies(self, server: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with closing(client), suppress(OSError):
            while data := await server.read(_CHUNK):
                self._totals.update(bytes=len(data), data_bytes=len(data) * self._is_data)
                client.write(data)
                await client.drain()


async def _serve(upstream: int, certificate: str, key: str) -> None:
    totals: Counter[str] = Counter()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection("127.0.0.1", upstream, limit=_CHUNK)
        link = _Connection(totals)
        await asyncio.gather(link.requests(reader, requests), link.replies(replies, writer))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
    print(server.sockets[0].getsockname()[1], flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps({**totals, "proxy_cpu": time.process_time()}), flush=True)


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), *sys.argv[2:]))
