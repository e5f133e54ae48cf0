"""Each kernel alone, below the drivers."""
