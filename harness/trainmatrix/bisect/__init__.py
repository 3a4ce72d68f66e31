"""Finding the first release of a package that breaks some cells."""
