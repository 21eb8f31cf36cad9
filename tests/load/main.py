"""Load tests against a running OpenAI-compatible server. Send them only to a server of your own."""

import argparse
import asyncio
import json
import math
import os
import resource
import sys
from pathlib import Path

from tests.load import modes, report
from tests.load.client import Client, Json, LoadError, Request
from tests.load.workload import Lengths, Workload


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("it must be above 0")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("it must be from 0 to 1")
    return float(text)


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="the server; its key is read from $SKIMD_API_KEY")
    add("--model", help="if not the first that the server lists")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--chat", action="store_true", help="send chats rather than completions")
    form("--token-ids", type=count, metavar="N", help="send ids below N rather than text, for exact lengths")
    add("--seed", type=int, help="repeats the prompts, which the server may then have cached")
    add("--timeout", type=positive, default=600, metavar="S", help="for one request")
    add("--json", type=Path, metavar="FILE", help="write the figures here too")


def add_traffic_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--requests", type=count, default=1000, metavar="N", help="how many to send")
    add("--seconds", type=positive, default=math.inf, metavar="S", help="send none after this time")
    add("--clients", type=count, default=64, metavar="N", help="requests open at once")
    add("--rate", type=positive, metavar="R", help="Poisson arrivals a second, rather than a closed loop")
    add("--prompt-tokens", type=Lengths.parse, default="1024", metavar="L", help=Lengths.__doc__)
    add("--output-tokens", type=Lengths.parse, default="128", metavar="L", help="likewise")
    add(
        "--prefixes", type=int, default=0, metavar="N", help="put one of N shared prefixes before each prompt"
    )
    add("--prefix-tokens", type=count, default=256, metavar="N", help="their length")
    add("--hang-ups", type=share, default=0, metavar="SHARE", help="clients that leave early")
    add("--bad", type=share, default=0, metavar="SHARE", help="requests that must be refused")
    add("--plot", type=Path, metavar="FILE", help="draw the latencies as SVG")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/load/run", description=__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="MODE")

    def add_mode(name: str, words: str) -> argparse.ArgumentParser:
        mode = subparsers.add_parser(
            name, help=words, description=words, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        mode.set_defaults(mode=getattr(modes, name))
        add_common_flags(mode)
        return mode

    add_traffic_flags(add_mode("load", "latency and throughput"))
    soak = add_mode("soak", "mixed requests, then checks that nothing has leaked or changed")
    add_traffic_flags(soak)
    soak.add_argument("--pid", type=count, help="the server's process, whose memory must stay flat")
    soak.set_defaults(requests=100_000, prompt_tokens="~32", output_tokens="~8", hang_ups=0.1, bad=0.1)
    soak.set_defaults(prefixes=8, prefix_tokens=128)
    cached = add_mode("cached", "the time to first token of further questions about a long document")
    cached.add_argument("--questions", type=count, default=5, metavar="N", help="after the first")
    gap = add_mode("gap", "the worst gap between a stream's tokens during a long prefill")
    gap.add_argument(
        "--stream-tokens", type=count, default=4096, metavar="N", help="must outlast the prefill"
    )
    gap.add_argument(
        "--short-after", type=positive, default=0.5, metavar="S", help="when a short request joins"
    )
    for mode in cached, gap:
        mode.add_argument("--document-tokens", type=count, default=128_000, metavar="N", help="its length")
    return parser.parse_args(arguments)


async def run(args: argparse.Namespace) -> Json:
    client = Client(args.url, os.environ.get("SKIMD_API_KEY"), args.timeout)
    model = args.model or json.loads((await client.ask(Request("/v1/models"))).body)["data"][0]["id"]
    workload = Workload(model, args.seed, args.token_ids, args.chat)
    await workload.calibrate(client)
    figures: Json = await args.mode(client, workload, args)
    return figures


def main(arguments: list[str] | None = None) -> int:
    args = parse(arguments)
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    try:
        figures = asyncio.run(run(args))
    except LoadError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(report.table(figures | {"failures": "\n".join(figures["failures"]) or "none"}))
    if args.json:
        args.json.write_text(json.dumps(figures) + "\n")
    return 1 if figures["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
