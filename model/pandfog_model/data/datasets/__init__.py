"""Public collections as their authors publish them, turned into a manifest. Needs no JAX."""
