"""Kafka's clients, topics, groups and logs."""
