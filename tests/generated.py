"""What is generated from the library's tables. Run this file to bring it all up to date."""

import re
from hashlib import sha256
from pathlib import Path

from advisor_fsm import diagram, timeline
from advisor_fsm.cli.costs import model_table
from advisor_fsm.cli.demo import run_demo
from advisor_fsm.rules.catalog import RULES

ROOT = Path(__file__).parents[1]
MACHINES = ("conversation", "full", "advisor")
SECTION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header, *rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def rule_row(rule):
    return f"`{rule.name}`", rule.level, rule.message.format(*["…"] * 3), rule.evidence


SECTIONS = {
    "rules": table(["Rule", "Level", "Message", "Evidence"], *map(rule_row, RULES.values())),
    "states": diagram("moves"),
    "models": table(*model_table()),
    **{machine: f"```mermaid\n{diagram(machine)}```\n" for machine in MACHINES},
}


def pages():
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def texts():
    for page in pages():
        text = page.read_text("utf-8")
        yield page, SECTION.sub(lambda found: found[1] + SECTIONS[found[2]] + found[3], text)
    yield ROOT / "diagrams" / "timeline.svg", timeline(run_demo(str), "svg")
    for machine in MACHINES:
        yield ROOT / "diagrams" / f"{machine}.mmd", diagram(machine)
        yield ROOT / "diagrams" / f"{machine}.dot", diagram(machine, "dot")


def stamp(machine):
    """Graphviz's output varies by version, so an SVG names the DOT that it was drawn from."""
    return f"<!-- from {sha256(diagram(machine, 'dot').encode()).hexdigest()} -->\n"


if __name__ == "__main__":
    for path, text in list(texts()):
        path.write_text(text, "utf-8")
    for machine in MACHINES:
        svg = diagram(machine, "svg") + stamp(machine)
        (ROOT / "diagrams" / f"{machine}.svg").write_text(svg, "utf-8")
