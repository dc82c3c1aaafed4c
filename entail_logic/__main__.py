"""`python -m entail_logic`."""

from entail_logic.cli.app import main

main()
