"""Window attention in Gluon for Hopper, with one module per warpgroup."""
