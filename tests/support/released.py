"""Release 0.1.0 with its `postgres` extra, as `make .tools/released/installed` leaves it.

`serve(command=released.HANMQ)` runs its broker.
"""

from tests.support.served import ROOT

FOLDER = ROOT / ".tools/released"
SOURCE = FOLDER / "source"
PACKAGES = FOLDER / "packages"  # its own two alone, for any Python
JS_CLIENT = SOURCE / "client/js/hanmq.js"
# Isolated, or PYTHONPATH and the working folder would put this checkout ahead of the release.
PYTHON = [FOLDER / "venv/bin/python", "-I"]
HANMQ = [*PYTHON, "-m", "hanmq"]
