"""What tests and benchmarks share: a real service to drive, tiny models, and reference implementations."""
