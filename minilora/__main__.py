"""`python -m minilora`, which is also how torchrun starts an installed copy."""

from minilora.cli import main

raise SystemExit(main())
