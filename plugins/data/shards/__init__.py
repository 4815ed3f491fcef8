"""Many Parquet or JSON Lines files, read a block of rows at a time."""
