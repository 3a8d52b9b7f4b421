"""Made-up examples of negation, and of texts that say nothing."""
