"""`python -m ctckit`."""

from ctckit.cli import main

if __name__ == "__main__":
    main()
