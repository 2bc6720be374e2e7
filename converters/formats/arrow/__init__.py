"""Arrow IPC, Parquet, and tables in memory."""
