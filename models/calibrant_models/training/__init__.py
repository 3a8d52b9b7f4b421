"""From labelled reports to bundles."""
