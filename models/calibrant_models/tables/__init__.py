"""One reader and one writer for every table format."""
