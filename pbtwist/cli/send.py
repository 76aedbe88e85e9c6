"""`pbtwist send` reads messages or VES events from its arguments, files or standard input, and sends them."""

import io
import json
import os
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

from pbtwist.cli.message_text import check_complete, parse_messages
from pbtwist.cli.parameters import destination_options, seconds
from pbtwist.client import Sender
from pbtwist.core.errors import SetupError
from pbtwist.core.text import counted
from pbtwist.sending import events
from pbtwist.sending.event_sender import EventSender
from pbtwist.wire.framing import PREFIXES, LengthFramer
from pbtwist.wire.protofiles import compile_protos, load_pool, message_class
from pbtwist.wire.ves import (
    LISTENER_VERSION,
    PERF3GPP,
    REQUIRED,
    WRONG_LISTENER_VERSION,
    CommonEventHeader,
    Perf3gppFields,
    VesEvent,
)
from pbtwist.wire.wtp import split_capture


@click.command()
@click.argument("inputs", metavar="[MESSAGE | FILE | -]...", nargs=-1)
@click.option(
    "--proto",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A .proto file, a descriptor set or an import folder. May be repeated.",
)
@click.option("--type", "type_name", help="The messages' type, with its package.")
@click.option("--raw", is_flag=True, help="The files hold serialised messages. This is so without --proto.")
@click.option("--bare", is_flag=True, help="Send no envelope, for a listener that has a `type`.")
@click.option(
    "--timeout",
    type=seconds(0.001),
    help="Give up after waiting this long for the collector. [default: 30s at the start and at the end]",
)
@click.option("--acknowledge/--no-acknowledge", default=True, help="Wait until the collector has synced the messages.")
@click.option("--framing", type=click.Choice(PREFIXES), default="len32", help="The listener's, for --no-acknowledge.")
@click.option("--ves", is_flag=True, help="Send VES events, as a network function would.")
@click.option("--domain", help="With --ves: the inputs are payloads, and each gets a header with this domain.")
@click.option("--source", help="The header's sourceName. [default: this host's name]")
@click.option("--header", metavar="FIELD=VALUE", multiple=True, help="Another field of the header. May be repeated.")
@destination_options
def send(
    inputs: Sequence[str],
    proto: Sequence[Path],
    type_name: str | None,
    raw: bool,
    bare: bool,
    timeout: float | None,
    acknowledge: bool,
    framing: str,
    ves: bool,
    domain: str | None,
    source: str | None,
    header: Sequence[str],
    to: str,
    **tls: Any,
) -> None:
    """Send messages to a collector.

    With --proto and --type, each input is JSON or text format, or a file of it. JSON may be an object, a list of
    them, or one after another. Standard input is read if nothing is named.

    Without them, each file is sent as it is, as one message. One whose name ends in .len32, .len16 or .varint holds
    several, each after its length.

    With --ves, each input is a whole VesEvent, or a .wtp file of ready frames. With --domain too, each is a payload,
    read as above; perf3gpp needs no --proto.

    \b
      pbtwist send --proto stats.proto --type Stats '{"name": "web1", "qps": 3}'
      pbtwist send --to udp://localhost:50000 capture.bin
      pbtwist send --ves --domain perf3gpp --source gnb-1 measurements.json
    """
    if bool(proto) != bool(type_name):
        raise click.UsageError("--proto and --type go together")
    if not ves and (domain or source or header):
        raise click.UsageError("--domain, --source and --header are for --ves")
    if ves and (bare or framing != "len32"):
        raise click.UsageError("--bare and --framing are not for --ves, which has frames of its own")
    if ves and not domain and (proto or source or header):
        raise click.UsageError("--proto, --source and --header need --domain; without it, inputs are whole events")
    kind = _message_class(proto, type_name) if type_name else None
    # Every input is read first, so that a mistake in the last message doesn't leave the others sent.
    inputs = inputs or ["-"]
    if ves:
        messages: list[Any] = (
            _wrap_payloads(inputs, kind, raw, domain, source, header)
            if domain
            else [frame for each in inputs for frame in _read_events(each, raw)]
        )
        with EventSender(to, timeout=timeout, **tls) as event_sender:
            event_sender.check()
            for frame in messages:
                event_sender.send_frames(frame)
    else:
        messages = [message for each in inputs for message in _read(each, kind, raw)]
        with Sender(to, timeout=timeout, acknowledge=acknowledge, framing=framing, **tls) as sender:
            sender.check()
            for message in messages:
                if isinstance(message, bytes):
                    sender.send_bare(message)
                elif bare:
                    sender.send_bare(type(message).SerializeToString(message))
                else:
                    sender.send(message)
    click.echo(f"Sent {counted(len(messages), 'message')} to {to}", err=True)


def _read_events(source: str, raw: bool) -> list[bytes]:
    if source.lower().endswith(".wtp"):
        return [frame for capture in _read(source, None, raw) for frame in split_capture(capture)]
    return [_checked_frame(event) for event in _read(source, VesEvent, raw)]


def _wrap_payloads(
    inputs: Sequence[str], kind: type[Message] | None, raw: bool, domain: str, source: str | None, header: Sequence[str]
) -> list[bytes]:
    try:
        given = json_format.ParseDict(dict(each.partition("=")[::2] for each in header), CommonEventHeader())
    except json_format.Error as error:
        raise SetupError(f"--header: {' '.join(str(error).split())}") from None
    fields = {field.name: value for field, value in given.ListFields() if field.name != "domain"}
    kind = kind or (Perf3gppFields if domain == PERF3GPP and not raw else None)
    payloads = [payload for each in inputs for payload in _read(each, kind, raw)]
    return [_checked_frame(events.event(domain, source or socket.gethostname(), each, **fields)) for each in payloads]


def _checked_frame(event: Any) -> bytes:
    """Check an event's header and frame it. The collector would drop a bad event and tell the sender nothing."""

    header = event.commonEventHeader
    if missing := [name for name in REQUIRED if not getattr(header, name)]:
        raise SetupError(f"an event's header lacks {', '.join(missing)}; with --domain, a header is made for you")
    if not re.fullmatch(LISTENER_VERSION, header.vesEventListenerVersion):
        raise SetupError(WRONG_LISTENER_VERSION)
    return events.frame(event)


def _message_class(proto: Sequence[Path], name: str) -> type[Message]:
    try:
        return message_class(load_pool(proto), name)
    except KeyError:
        files = compile_protos(proto).file
        names = [f"{file.package}.{each.name}".lstrip(".") for file in files[::-1] for each in file.message_type]
        raise SetupError(f"there is no type {name} in --proto, which has: {', '.join(names[:20])}") from None


def _read(source: str, kind: type[Message] | None, raw: bool) -> Iterator[Any]:
    """Yield the messages in one input, as instances of `kind`, or as bytes if that is None."""

    is_literal = kind is not None and not raw and re.search("[{:]", source) and not os.path.exists(source)  # noqa: PTH110
    name = "the message" if is_literal else "standard input" if source == "-" else source
    try:
        data = (
            source.encode() if is_literal else sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        )
        if kind is None:
            yield from _frames(source, data)
            return
        if raw:
            yield from (check_complete(kind.FromString(frame)) for frame in _frames(source, data))
        else:  # Windows' shells write UTF-16.
            yield from parse_messages(io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read(), kind)
    except OSError as error:
        raise SetupError(f"can't read {name}: {error.strerror}; to send JSON, give --proto and --type") from None
    except UnicodeError:
        raise SetupError(f"{name} is not UTF-8 text; if it holds a serialised message, add --raw") from None
    except (ValueError, DecodeError) as error:
        raise SetupError(f"{name}: {' '.join(str(error).split())}") from None


def _frames(name: str, data: bytes) -> list[bytes]:
    framing = name.rpartition(".")[2].lower()
    if framing not in PREFIXES:
        return [data]
    framer = LengthFramer(framing)
    frames, faults = framer.feed(data)
    for fault in faults + framer.abandon("truncated", "it ends"):
        raise ValueError(fault.detail)
    return frames
