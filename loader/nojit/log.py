"""The `nojit` logger. Import this late: `logging` takes milliseconds to import, unless a framework already has."""

import logging

logger = logging.getLogger("nojit")
logger.addHandler(logging.NullHandler())
