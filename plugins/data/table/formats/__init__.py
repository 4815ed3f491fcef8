"""Reading each file format into a pyarrow.Table."""
