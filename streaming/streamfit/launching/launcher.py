"""Runs a submitted job in its driver."""

import base64
import io
import os
import sys
import zipfile

from streamfit.cli.launching.launcher import REMOTE_VARIABLE
from streamfit.cli.main import main
from streamfit.protocol.errors import Superseded


def launch(payload: str) -> None:
    """Unpacks the job into the container's own directory, beside what `--files` brought, and runs it."""
    if payload:
        zipfile.ZipFile(io.BytesIO(base64.b64decode(payload))).extractall()
        os.environ[REMOTE_VARIABLE] = "1"
    try:
        main()
    except SystemExit as ending:
        # YARN and Kubernetes would start it again, and the two drivers would take the job from each other for ever.
        sys.exit(0 if payload and ending.code == Superseded.exit_status else ending.code)
