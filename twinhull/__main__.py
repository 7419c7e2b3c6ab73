"""`python -m twinhull`."""

import sys

from twinhull.main import main

sys.exit(main())
