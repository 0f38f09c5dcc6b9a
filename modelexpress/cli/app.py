"""The commands. Each imports what it needs when it runs, so that `--help` and the registry stay light."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from modelexpress.errors import ModelExpressError
from modelexpress.settings import DEFAULT_REGISTRY_PORT

app = typer.Typer(
    help="Start an inference replica from a running peer's memory instead of from storage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_Model = Annotated[str, typer.Argument(help="A Hub id, a folder or an object-store URI, then any `vllm serve` flags.")]
_TAKES_ENGINE_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = DEFAULT_REGISTRY_PORT,
    store: Annotated[str, typer.Option(help="Where to keep the records.")] = "memory://",
) -> None:
    """Run the registry."""
    from modelexpress.cli.serve import run

    run(host, port, store)


@app.command(context_settings=_TAKES_ENGINE_FLAGS)
def verify(
    context: typer.Context,
    model: _Model,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest logprob difference that passes.")] = 0,
    start_timeout: Annotated[float, typer.Option(min=1, help="Seconds that each replica may take to start.")] = 3600,
) -> None:
    """Start one vLLM replica from storage and one from that peer, and compare their outputs."""
    from modelexpress.cli.verify import run

    raise typer.Exit(0 if run(model, context.args, tolerance, start_timeout) else 1)


@app.command(context_settings=_TAKES_ENGINE_FLAGS)
def identity(
    context: typer.Context, model: _Model, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Print the identity, its mx_source_id and each rank's shard. Starts no engine."""
    from modelexpress.cli.identity import run

    run(model, context.args, as_json)


@app.command()
def seal(folder: Annotated[Path, typer.Argument(help="The checkpoint's folder.")]) -> None:
    """Record a local checkpoint's full content digest, so that its copies match each other."""
    from modelexpress.cli.seal import run

    run(folder)


def main() -> None:
    try:
        app()
    except ModelExpressError as error:
        print(f"modelexpress: {error}", file=sys.stderr)
        sys.exit(1)
