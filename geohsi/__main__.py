"""`python -m geohsi` runs the `geohsi` command."""

from .cli import script

if __name__ == "__main__":  # Dask's worker processes import this module too
    script()
