"""python -m stillvox_server PROGRAM [ARGUMENT...] runs a program that is not on the PATH."""

import sys

from stillvox_server import run

if len(sys.argv) < 2:
    sys.exit(__doc__)
run(sys.argv[1], sys.argv[2:])
