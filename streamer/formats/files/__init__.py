"""Reads CSV, JSON and Parquet files, as spreadsheets and data warehouses export them, one chunk at a time."""
