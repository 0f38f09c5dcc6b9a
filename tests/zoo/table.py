"""Writes the zoo's results into the manual, below its own text."""

from collections import Counter

import vllm

from tests.zoo.trial import DIFFERENT, EQUAL_OUTPUTS, EQUAL_STATE, NOT_BUILT, STORAGE

_START = "## Results\n"


def row(name, result):
    why = result.why.replace("|", "\\|").replace("<", "&lt;").replace("](", "] (")
    return f"| {name} | {result.verdict} | {why} |"


def write(page, results, architectures):
    groups = {
        "Formats and features": {name: result for name, result in results.items() if name not in architectures},
        "Architectures": {name: results[name] for name in architectures},
    }
    counts = [Counter(result.verdict for result in group.values()) for group in groups.values()]
    lines = [f"With vLLM {vllm.__version__}.", "", f"| Result | {' | '.join(groups)} |", "|---|---|---|"]
    for verdict in (EQUAL_OUTPUTS, EQUAL_STATE, STORAGE, DIFFERENT, NOT_BUILT):
        lines.append(f"| {verdict} | {' | '.join(str(count[verdict]) for count in counts)} |")
    for title, group in groups.items():
        lines += ["", f"### {title}", "", "| Model | Result | Why no more was shown |", "|---|---|---|"]
        lines += [row(name, result) for name, result in group.items()]
    page.write_text(page.read_text().partition(_START)[0] + "\n".join([_START, *lines, ""]))
