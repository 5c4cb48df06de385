"""Turning what users can put right into one message and an exit status."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from ismt.cli.allocator import keep_freed_memory
from ismt.errors import EXPLAINABLE, INTERRUPTED_STATUS, Interrupted, UserError, explain

NO_DETECTRON2 = """ISMT needs Detectron2, which is not on PyPI. Install it with one of:
  conda install -c conda-forge detectron2
  pip install --no-build-isolation 'git+https://github.com/facebookresearch/detectron2.git'"""


def guarded(work: Callable[..., int | None], *arguments: Any) -> int:
    """Do the work and return the exit status."""
    keep_freed_memory()
    try:
        if importlib.util.find_spec("detectron2") is None:
            raise UserError(NO_DETECTRON2)
        return work(*arguments) or 0
    except EXPLAINABLE as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        print(f"error: ISMT needs the Python module {error.name}. See docs/install.md.", file=sys.stderr)
        return 2
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        return INTERRUPTED_STATUS
    except KeyboardInterrupt:
        return 130
