"""`python -m lever` is the `lever` program."""

from lever.cli import main

main()
