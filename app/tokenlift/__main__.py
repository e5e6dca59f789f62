"""`python -m tokenlift`, for a checkout that isn't installed."""

from tokenlift.cli.main import main

raise SystemExit(main())
