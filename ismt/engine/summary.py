"""A run's last words: how good the model is, and what to run next."""

import logging
import shlex
from pathlib import Path

from ismt.report.findings import NOISE_AP, findings
from ismt.report.page import write_report
from ismt.report.run import Run
from ismt.report.verdict import verdict
from ismt.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def conclude(folder: Path) -> None:
    write_report([folder], folder / "report.html")
    results = Run(folder).results
    lines = ["Training is done."]
    if final := results.get("final"):
        lines.append(f"AP is {final['AP']:.1f}, and {final['AP50']:.1f} at IoU 0.5.")
        if "burn_in" in results:
            lines[-1] += f" After the burn-in it was {results['burn_in']['AP']:.1f}."
        if (best := results["best"])["AP"] >= final["AP"] + NOISE_AP:
            lines.append(
                f"{folder / 'model_best.pth'}, from step {best['iteration']}, did better: AP {best['AP']:.1f}."
            )
        lines.append(verdict(folder))
    lines += [finding.text for finding in findings(folder)]
    run = shlex.quote(str(folder))
    lines += [
        f"Next, open {folder / 'report.html'}, or run:",
        f"  ismt predict {run} PHOTOS",
        *([f"  ismt labels {run} --output labels.json"] if RunFolder(folder).snapshots() else []),
        f"  ismt export {run}",
    ]
    logger.info("%s", "\n".join(lines))
