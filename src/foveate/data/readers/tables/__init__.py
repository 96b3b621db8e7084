"""Readers of label tables: CSV, TSV, Excel and JSON Lines."""
