"""How a benchmark that starts ranks ends."""

import sys
from collections.abc import Callable
from typing import NoReturn

from flagline.launch.arguments import UsageError
from flagline.launch.mps import MpsError


def run(main: Callable[[], int]) -> NoReturn:
    """Exits with main's status, or with 2 and a message if the user has something to change."""
    try:
        sys.exit(main())
    except (UsageError, MpsError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
