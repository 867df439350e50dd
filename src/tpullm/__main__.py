"""`python -m tpullm`."""

import sys

from tpullm.tools.cli import main

sys.exit(main())
