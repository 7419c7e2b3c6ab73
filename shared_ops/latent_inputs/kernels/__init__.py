"""Device code for the inputs of sparse MLA."""
