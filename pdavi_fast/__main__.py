"""`python -m pdavi_fast`, the same as `pdavi-fast`."""

import sys

from pdavi_fast.cli import main

sys.exit(main())
