"""The sink: calibrated records into Parquet."""
