"""modelexpress seal"""

from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress, SpinnerColumn, TransferSpeedColumn

from modelexpress.identity.checkpoint.seal import SEAL_NAME, write_seal


def run(folder: Path) -> None:
    console = Console(stderr=True)
    columns = SpinnerColumn(), "hashing", DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=None)
        seal = write_seal(folder, lambda nbytes: progress.advance(task, nbytes))
    print(f"sealed {len(seal.files)} file(s) in {folder / SEAL_NAME}\nrevision: {seal.revision}")
