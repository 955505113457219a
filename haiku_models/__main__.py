"""`python -m haiku_models`: the same as the `haiku-models` command."""

import sys

from haiku_models.cli.main import main

sys.exit(main())
