"""torchrun, with its own reports sent to a file: the supervisor tells the user what went wrong."""

import logging
import os
import sys
import traceback
from pathlib import Path

from tuner.distributed.orphans import CONTROL, exit_with_supervisor


def main() -> None:
    exit_with_supervisor()
    from torch.distributed import run

    logging.disable()
    try:
        run.main()
    except Exception:
        Path(os.environ[CONTROL], "torchrun.log").write_text(traceback.format_exc(limit=-1))
        sys.exit(1)


if __name__ == "__main__":
    main()
