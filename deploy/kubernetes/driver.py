"""The Spark Operator's main file. The operator restarts after any failure, so a takeover must not look like one."""

import sys

from streamfit import Superseded
from streamfit.cli.main import main

try:
    main()
except SystemExit as ending:
    sys.exit(0 if ending.code == Superseded.exit_status else ending.code)
