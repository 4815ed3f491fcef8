# A CSV, TSV, Parquet or JSON Lines file. Columns are given by name, or by number from 0 (-1 is the last).
_target_: runner.plugins.data.table.dataset.table
path: null
target: null
val_path: null  # A split with a file of its own takes no rows from path.
test_path: null
val_size: 0.1  # A share of the rows, or a number of rows.
test_size: 0.2
split_seed: 0
ignore: []  # Columns to leave out.
categorical: []  # Columns to read as categories, whatever they look like.
text: []  # Columns to read as free text.
missing: [NA, N/A, n/a, "#N/A", NaN, nan, "null", "NULL", "?"]  # Besides empty cells.
missing_target: error  # error or drop
max_categories: 1000
text_features: 2048  # For each text column.
# How the file is spelt. null finds it from the file.
separator: null  # One character, or comma, semicolon, tab or space.
charset: null
header: null
skip_lines: null  # Lines above the table.
decimal: null  # point or comma
date_order: null  # dmy or mdy
