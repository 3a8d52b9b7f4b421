"""The small encoder of `--fast`: dilated convolutions over word embeddings."""
