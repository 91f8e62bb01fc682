"""The functions and the tool of review.yaml."""

from importlib import metadata

import tellask

EXAMPLES = "click pyyaml aiohttp"


def packages(ctx: tellask.Context, names: str | None) -> list[str]:
    return sorted(set((names or EXAMPLES).lower().replace(",", " ").split()))


@tellask.tool(idempotent=True)
def get_license(ctx: tellask.Context, package: str) -> str:
    """Get the license of a package.

    Args:
        package: The name of the package.
    """
    fields = metadata.metadata(package)
    classifiers = [each for each in fields.get_all("Classifier", []) if each.startswith("License ::")]
    # The old License field comes last, because some packages put the whole text there.
    declared = (
        fields.get("License-Expression")
        or ", ".join(each.rpartition(" :: ")[2] for each in classifiers)
        or fields.get("License", "").strip().partition("\n")[0]
        or "none declared"
    )
    ctx.set("licenses", {package.lower(): declared})
    return f"The license of {package} is {declared}."


def report(ctx: tellask.Context, _: object) -> str:
    """Each verdict stands beside what the tool found, so that one with nothing behind it shows."""
    licenses = ctx.state.get("licenses", {})
    lines = ["| Package | Declared license | Verdict |", "|---|---|---|"]
    for entry in ctx.state.get("verdicts", []):
        declared = licenses.get(entry["package"], "not found")
        lines.append(f"| {entry['package']} | {declared} | {' '.join(entry['verdict'].split())} |")
    return "\n".join(lines)
