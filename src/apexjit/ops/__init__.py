"""One module for each family of operators: checks, the torch twin, the choice of path, autograd."""
