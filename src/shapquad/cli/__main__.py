"""`python -m shapquad.cli` is the `shapquad` command."""

import sys

from shapquad.cli import main

sys.exit(main())
