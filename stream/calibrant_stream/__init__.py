"""Calibrant on Kafka: the scorer, the Parquet sink, the monitor and a local broker."""
