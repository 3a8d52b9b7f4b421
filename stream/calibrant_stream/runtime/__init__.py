"""What every role needs in order to run: a lifecycle, endpoints, logs and processes."""
