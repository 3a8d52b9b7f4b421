"""Transformer encoders: BERT and its relatives."""
