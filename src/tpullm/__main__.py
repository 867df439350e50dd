"""`python -m tpullm`."""

import sys

from tpullm.cli import main

sys.exit(main())
