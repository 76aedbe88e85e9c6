"""The command `pbtwist rejects`."""

import base64
import json
import sys
from pathlib import Path
from typing import Any

import click

from pbtwist.cli.control import Control, data_dir_option, json_option, sender_option
from pbtwist.cli.grid import local_time, show_grid


def _reason(text: str) -> str:
    return "_".join(text.lower().replace("-", " ").split())


@click.command()
@click.option(
    "--reason", type=_reason, metavar="REASON", help="Only those refused for this reason, such as unknown_type."
)
@sender_option
@click.option("--id", type=click.IntRange(1, 1 << 62), help="Only this one.")
@click.option("--limit", "-n", type=click.IntRange(1, 1 << 62), default=50, help="List this many of the newest.")
@click.option("--dump", type=click.IntRange(1, 1 << 62), metavar="ID", help="Write its bytes; as hex on a terminal.")
@click.option("--retry", is_flag=True, help="Feed all that match to the collector again, once.")
@click.option("--summary", is_flag=True, help="Count them by sender and reason, and say what to do.")
@json_option
@data_dir_option
def rejects(
    limit: int, dump: int | None, retry: bool, summary: bool, as_json: bool, data_dir: Path, **wanted: object
) -> None:
    """List the messages that were refused, and why.

    \b
      pbtwist rejects --summary
      pbtwist rejects --dump 7 | protoc --decode_raw
      pbtwist rejects --reason unknown_type --retry
    """
    match = {name: value for name, value in wanted.items() if value is not None}
    if dump and retry:
        raise click.UsageError("to retry one message, give --id and --retry")
    if summary and (dump or retry or "id" in match):
        raise click.UsageError("--summary goes only with --sender, --reason and --limit")
    if summary:
        with Control(data_dir, "reject_summary", match=match, limit=limit) as control:
            _summarise(control.receive(), as_json)
    elif dump:
        with Control(data_dir, "dump", id=dump) as control:
            _dump(base64.b64decode(control.receive()["data"]))
    elif retry:
        with Control(data_dir, "retry", match=match) as control:
            reply = control.receive()
        left = f"; {reply['left']} were never whole messages, and stay" if reply["left"] else ""
        click.echo(json.dumps(reply) if as_json else f"Fed {reply['retried']} messages in again{left}")
    else:
        with Control(data_dir, "rejects", match=match, limit=limit) as control:
            _list(list(control), as_json)


def _list(found: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        click.echo("".join(f"{json.dumps(each)}\n" for each in found), nl=False)
    elif not found:
        click.echo("No rejects.", err=True)
    else:
        rows = [
            [
                str(each["id"]),
                local_time(each["arrived"]),
                each["sender"],
                str(each["size"]),
                each["reason"],
                each["detail"],
            ]
            for each in found
        ]
        show_grid(["id", "arrived", "sender", "bytes", "reason", "detail"], rows, right=(0, 3))


def _summarise(found: dict[str, Any], as_json: bool) -> None:
    groups = found["groups"]
    if as_json or not groups:
        _list(groups, as_json)
        return
    rows = [
        [
            each["sender"],
            each["reason"],
            f"{each['messages']:,}",
            str(each["id"]),
            local_time(each["arrived"]),
            each["detail"],
        ]
        for each in groups
    ]
    show_grid(["sender", "reason", "rejects", "newest", "arrived", "detail"], rows, right=(2, 3))
    if found["group_count"] > len(groups):
        click.echo(f"These are the newest {len(groups):,} of {found['group_count']:,} groups.")
    click.echo()
    for reason, advice in {each["reason"]: each["advice"] for each in groups if each["advice"]}.items():
        click.echo(f"{reason}: {advice}")


def _dump(data: bytes) -> None:
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(data)
        return
    for at in range(0, len(data), 16):
        line = data[at : at + 16]
        click.echo(f"{at:08x}  {line.hex(' '):<47}  {''.join(chr(c) if 32 <= c < 127 else '.' for c in line)}")
