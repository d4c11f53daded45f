"""Plans as tables, sentences and JSON."""
