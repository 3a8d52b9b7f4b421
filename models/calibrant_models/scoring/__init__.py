"""From reports to probabilities: the path that files, streams, calls and the Python API share."""
