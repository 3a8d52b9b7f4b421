"""The values of a report, and the one parser that reads them from any source."""
