"""One self-contained HTML page about one run or several."""

from pathlib import Path

import jinja2

from ismt.errors import UserError
from ismt.report.charts import chart_groups, round_ticks
from ismt.report.findings import diagnose
from ismt.report.gallery import strips
from ismt.report.run import Run, read_runs
from ismt.report.verdict import judge
from ismt.storage.files import write_bytes


def write_report(runs: list[Path], output: Path) -> None:
    """Write the page for these run folders and the twins that they hold. A reader never sees half a page."""
    page = _render(read_runs(runs)).encode(errors="replace")
    if output.is_dir():
        raise UserError(f"The report cannot be written to {output}: it is a folder.")
    if output.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report cannot be written to {output}: its name must end in .html.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(output, page)
    except OSError as error:
        raise UserError(f"The report cannot be written to {output}: {error.strerror}.") from error


def _render(runs: list[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ismt.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(diagnose=diagnose, judge=judge, round_ticks=round_ticks, strips=strips)
    return environment.get_template("page.html").render(
        runs=runs,
        names=_names(runs),
        charts=chart_groups(runs),
        classes=list(dict.fromkeys(name for run in runs for name in run.data.get("classes", []))),
    )


def _names(runs: list[Run]) -> list[str]:
    """The shortest endings of the folders' paths that tell them apart."""
    paths = [run.folder.resolve().parts for run in runs]
    names = []
    for path in paths:
        length = 2 if path[-1] == "twin" else 1
        while sum(other[-length:] == path[-length:] for other in paths) > 1:
            length += 1
        names.append(str(Path(*path[-length:])))
    return names
