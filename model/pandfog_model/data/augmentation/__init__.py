"""Random crops and alterations of training scans, in JAX so that they run on the accelerator."""
