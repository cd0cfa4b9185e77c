"""Test data and ready-made gateways, for the tests and the benchmarks. It needs no pytest."""
