"""The commands. Each imports what it needs when it runs, so that `--help` and the registry stay light."""

import gc
import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from modelexpress.errors import ModelExpressError, SettingsError
from modelexpress.settings import DEFAULT_REGISTRY_PORT, Settings, values
from modelexpress.text import plain
from modelexpress.version import VERSION

app = typer.Typer(
    help="Start an inference replica from a running peer's memory instead of from storage.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's help shows a flag as if it took a value.
    pretty_exceptions_enable=False,
)

_Model = Annotated[str, typer.Argument(help="A Hub id, a folder or an object-store URI, then any `vllm serve` flags.")]
_HubId = Annotated[str, typer.Argument(help="Such as Qwen/Qwen3-30B-A3B.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Identity = Annotated[
    str, typer.Argument(help="An mx_source_id that the registry knows, or a file of `identity --json`.")
]
_TAKES_ENGINE_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}
# The extra that brings each package which a command may find missing.
_EXTRAS = {
    "torch": "nixl",
    "nixl": "nixl",
    "vllm": "vllm",
    "boto3": "s3",
    "google": "gcs",
    "azure": "azure",
}


@app.callback(invoke_without_command=True)
def _before_any_command(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print("modelexpress", VERSION)
        raise typer.Exit


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = DEFAULT_REGISTRY_PORT,
    store: Annotated[
        str | None,
        typer.Option(help="memory://, or a redis:// or rediss:// URL that replicas share.", show_default="memory://"),
    ] = None,
) -> None:
    """Run the registry."""
    from modelexpress.cli.serve import run

    run(host, port, store)


@app.command()
def hold(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As the engines were given them.")],
    folder: Annotated[Path, typer.Option("--dir", help="A folder on a local disk or tmpfs.")],
    max_bytes: Annotated[
        str, typer.Option(metavar="SIZE", help="Such as 1.5TB or 750Gi.", show_default="leaves 20% of the disk free")
    ] = "",
    versions: Annotated[bool, typer.Option("--versions", help="Also keep the newest refit of each run.")] = False,
) -> None:
    """Keep these models' shards, small files and compile caches, and serve them when no replica runs."""
    from modelexpress.cli.hold import run

    run(folder, models, max_bytes, versions)


@app.command()
def download(
    model: _HubId,
    revision: Annotated[str, typer.Option("--revision", "-r", help="A branch, a tag or a commit.")] = "main",
    cache_dir: Annotated[Path | None, typer.Option(help="Where to put it.", show_default="the Hub's cache")] = None,
    ignore_weights: Annotated[bool, typer.Option("--ignore-weights", help="Only the other files.")] = False,
    registry_only: Annotated[bool, typer.Option("--registry-only", help="Copy nothing to this host.")] = False,
) -> None:
    """Get a Hub model through the registry, which downloads it once for the cluster. Prints its folder."""
    from modelexpress.cli import models

    models.download(model, revision, cache_dir, ignore_weights, copies=not registry_only)


@app.command("list")
def list_models(as_json: _Json = False) -> None:
    """Show the models that the registry has downloaded."""
    from modelexpress.cli import models

    models.show(as_json)


@app.command()
def clear(model: _HubId) -> None:
    """Delete the registry's download of a model. Copies on other hosts stay."""
    from modelexpress.cli import models

    models.clear(model)


@app.command(context_settings=_TAKES_ENGINE_FLAGS)
def verify(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A model and its `vllm serve` flags. With --against, a running replica's URL.")
    ] = "",
    against: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Start nothing, and compare with this running replica. "
            "--api-key and --served-model-name then take one value for both, or one for each.",
        ),
    ] = None,
    source_flags: Annotated[str, typer.Option(metavar="FLAGS", help="More `vllm serve` flags, for the source.")] = "",
    target_flags: Annotated[str, typer.Option(metavar="FLAGS", help="The same for the target, such as '-tp 2'.")] = "",
    tolerance: Annotated[float, typer.Option(min=0, help="The largest logprob difference that passes.")] = 0,
    start_timeout: Annotated[float, typer.Option(min=1, help="Seconds that each replica may take to start.")] = 3600,
) -> None:
    """Start one vLLM replica from storage and one from that peer, and compare their outputs."""
    if against is not None:
        if source_flags or target_flags:
            raise SettingsError("--against starts nothing, so it takes neither --source-flags nor --target-flags")
        from modelexpress.cli.verify import running

        raise typer.Exit(0 if running.run([*filter(None, [model]), *context.args], against, tolerance) else 1)
    if not model:
        raise SettingsError("name a model to start twice, or compare running replicas with: verify URL --against URL")
    if not importlib.util.find_spec("vllm"):  # Otherwise the error would name only the first of its dependencies.
        raise ModuleNotFoundError(name="vllm")
    from modelexpress.cli.verify import started

    raise typer.Exit(
        0 if started.run(model, context.args, (source_flags, target_flags), tolerance, start_timeout) else 1
    )


@app.command(context_settings=_TAKES_ENGINE_FLAGS)
def identity(context: typer.Context, model: _Model, as_json: _Json = False) -> None:
    """Print the identity, its mx_source_id and each rank's shard. Starts no engine."""
    from modelexpress.cli.identity import run

    run(model, context.args, as_json)


@app.command(context_settings=_TAKES_ENGINE_FLAGS)
def plan(
    context: typer.Context,
    launcher: Annotated[str, typer.Argument(help="vllm, sglang, nemo-rl, vime or slime, then its own arguments.")],
    as_json: _Json = False,
) -> None:
    """Resolve a launcher's settings to tp, pp, dp, pcp, ep and each rank's shard. Needs no engine."""
    from modelexpress.cli.plan import run

    run(launcher, context.args, as_json)


@app.command()
def seal(folder: Annotated[Path, typer.Argument(help="The checkpoint's folder.")]) -> None:
    """Record a local checkpoint's full content digest, so that its copies match each other."""
    from modelexpress.cli.seal import run

    run(folder)


@app.command()
def sources(
    model: Annotated[str, typer.Argument(help="Only this id, or models whose name contains this.")] = "",
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing them, with the progress of loads.")] = False,
    wait: Annotated[
        int | None,
        typer.Option(min=1, metavar="REPLICAS", help="Wait until the newest id has this many whole replicas."),
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="SECONDS", help="When --wait gives up and exits 1.")] = "3600",
    as_json: _Json = False,
) -> None:
    """Show who serves what, who is loading, and why a replica read storage."""
    if watch and wait:
        raise SettingsError("give --watch or --wait, not both")
    from modelexpress.cli.fleet import sources

    if wait:
        sources.wait(model.strip(), wait, _seconds(timeout), as_json)
    else:
        sources.run(model.strip(), watch, as_json)


@app.command()
def drain(
    timeout: Annotated[
        str, typer.Option(metavar="SECONDS", help="How long readers may take.", show_default="MX_DRAIN_TIMEOUT")
    ] = "",
    pid: Annotated[int | None, typer.Option(min=1, help="Only this process and its descendants.")] = None,
) -> None:
    """Stop this pod's sources once their readers have finished. The engine goes on serving requests."""
    from modelexpress.serve.drain import drain_workers

    drained = drain_workers(_seconds(timeout) if timeout else Settings().drain_timeout, pid)
    print(f"drained {len(drained)} worker(s)")
    for worker in drained:
        if worker.problem:
            print(f"modelexpress: process {worker.pid}: {worker.problem}", file=sys.stderr)


@app.command()
def diff(left: _Identity, right: _Identity, as_json: _Json = False) -> None:
    """Show why two identities differ, field by field."""
    from modelexpress.cli.fleet.diff import run

    run(left, right, as_json)


@app.command()
def doctor(as_json: _Json = False) -> None:
    """Check whether this host is ready to load from peers."""
    from modelexpress.cli.doctor import run

    raise typer.Exit(0 if run(as_json) else 1)


@app.command()
def selftest(
    listen: Annotated[bool, typer.Option("--listen", help="Wait for one test from another host.")] = False,
    source: Annotated[str | None, typer.Option("--from", metavar="HOST", help="Pull from a host that listens.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For --listen and --from.")] = 8002,
    gigabytes: Annotated[
        float | None, typer.Option(min=0.01, max=128, help="The weights' size.", show_default="1, or 4 on a GPU")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Prove this host's memory kinds and transports, and measure them. Needs no engine, registry or model."""
    if listen and (source or gigabytes or as_json):
        raise SettingsError("--listen takes only --port. Give the other options on the other host, with --from.")
    from modelexpress.cli import selftest

    if listen:
        selftest.listen(port)
    elif not selftest.run(source, port, gigabytes, as_json):
        raise typer.Exit(1)


def _seconds(timeout: str) -> float:
    """Those who know kubectl write 120s or 10m."""
    try:
        return values.seconds_or_zero(timeout.strip())
    except SettingsError as error:
        raise SettingsError(f"--timeout {timeout} is invalid: {error}") from None


def main() -> None:
    # With a large fleet in memory, the collector would otherwise search it again after every 700 new objects.
    gc.set_threshold(50_000)
    try:
        app()
    except ModelExpressError as error:
        print("modelexpress:", "\n".join(map(plain, str(error).split("\n"))), file=sys.stderr)
        sys.exit(1)
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _EXTRAS:
            raise
        sys.exit(
            f'modelexpress: this needs {package}. Run it where the engine runs, or: pip install ".[{_EXTRAS[package]}]"'
        )
