"""Devices that speak gRPC through grpcio, which shares no code with our own gRPC. Their messages are plain bytes."""

import queue
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import grpc

from pbtwist.wire.vendors import SubscribeRequest, SubscribeResponse
from testbed.collector import Collector, free_port, wait_for

_OPTIONS = {"grpc.enable_http_proxy": 0, "grpc.use_local_subchannel_pool": 1, "grpc.max_send_message_length": -1}


def gnmi_leaf(container: str, number: int, text: str = "") -> bytes:
    """A SubscribeResponse whose row, in the table gnmi.<container>, has that number as `n`."""
    updates = [{"path": {"elem": [{"name": "n"}]}, "val": {"uint_val": number}}]
    updates += [{"path": {"elem": [{"name": "text"}]}, "val": {"string_val": text}}] * bool(text)
    time = 1_800_000_000_000_000_000 + number * 1000
    notification = {"timestamp": time, "prefix": {"elem": [{"name": container}]}, "update": updates}
    return SubscribeResponse(update=notification).SerializeToString()


def wait_for_numbers(collector: Collector, table: str, expected: Iterable[int]) -> None:
    """Wait until the column `n` of a table holds just these numbers, once each."""
    wanted = sorted(expected)

    def stored() -> list[int] | str:
        try:
            return sorted(row["n"] for row in collector.query(table, "n"))
        except RuntimeError as error:  # The table is yet to be made.
            return str(error)

    wait_for(lambda: stored() == wanted, lambda: f"{len(wanted)} rows in {table}, got {stored()}\n{collector.log}")


def dial(port: int, ca: Path | None = None, identity: tuple[Path, Path] | None = None, **options: int) -> grpc.Channel:
    """A connection of its own to a loopback port. `options` are grpcio's, without their "grpc."."""
    own = list((_OPTIONS | {f"grpc.{name.replace('__', '.')}": value for name, value in options.items()}).items())
    if not ca:
        return grpc.insecure_channel(f"127.0.0.1:{port}", own)
    cert, key = [file.read_bytes() for file in identity] if identity else (None, None)
    return grpc.secure_channel(f"127.0.0.1:{port}", grpc.ssl_channel_credentials(ca.read_bytes(), key, cert), own)


def dial_out(channel: grpc.Channel, path: str, requests: Iterable[bytes], **options: Any) -> list[bytes]:
    """Make one call to its end, and return the answers. It raises grpc.RpcError unless the status is OK."""
    return list(channel.stream_stream(path)(iter(requests), timeout=60, **options))


class GnmiTarget:
    """It serves Subscribe on a loopback port, and may be stopped and started again there."""

    def __init__(
        self,
        identity: tuple[Path, Path] | None = None,
        client_ca: Path | None = None,
        login: tuple[str, str] | None = None,
        host: str = "127.0.0.1",
        **options: Any,
    ) -> None:
        self.port = free_port()
        self.address = f"{host}:{self.port}"
        self.login = login
        self.requests: list[Any] = []
        """Each SubscribeRequest that was accepted."""
        self.calls: list[queue.SimpleQueue[bytes | grpc.StatusCode]] = []
        """Each open call sends what is put in its queue, and ends at a status."""
        self.first: list[bytes] = []
        """Each call starts with these responses."""
        self._options = options
        self._credentials = identity and grpc.ssl_server_credentials(
            [(identity[1].read_bytes(), identity[0].read_bytes())],
            client_ca and client_ca.read_bytes(),
            bool(client_ca),
        )

    def __enter__(self) -> Self:
        handler = grpc.stream_stream_rpc_method_handler(self._subscribe)
        handlers = [grpc.method_handlers_generic_handler("gnmi.gNMI", {"Subscribe": handler})]
        self._server = grpc.server(ThreadPoolExecutor(8), handlers, **self._options)
        if self._credentials:
            self._server.add_secure_port(self.address, self._credentials)
        else:
            self._server.add_insecure_port(self.address)
        self._server.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop(0).wait()

    def send(self, *responses: bytes | grpc.StatusCode) -> None:
        for call in list(self.calls):
            for response in responses:
                call.put(response)

    def _subscribe(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        metadata = dict(context.invocation_metadata())
        given = metadata.get("username"), metadata.get("password")
        if self.login and given != self.login:  # Some devices do quote what they refuse.
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"no user {given[0]} with the password {given[1]}")
        self.requests.append(SubscribeRequest.FromString(next(requests)))
        call = queue.SimpleQueue[bytes | grpc.StatusCode]()
        if context.add_callback(lambda: call.put(grpc.StatusCode.CANCELLED)):
            self.calls.append(call)
            try:
                yield from self.first
                while isinstance(response := call.get(), bytes):
                    yield response
            finally:
                self.calls.remove(call)
            context.abort(response, "the device gave up")
