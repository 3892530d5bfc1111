"""`python -m rollwright`."""

from rollwright._cli.main import main

if __name__ == "__main__":
    main()
