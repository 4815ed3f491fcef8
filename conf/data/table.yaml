# A CSV, TSV, Parquet, JSON or .xlsx file, or its URL. Columns are given by name, or by number from 0 (-1 is the last).
_target_: runner.plugins.data.table.dataset.table
path: null
target: null
val_path: null  # A split with a file of its own takes no rows from path.
test_path: null
val_size: 0.1  # A share of the rows, or a number of rows.
test_size: 0.2
split_seed: 0
folds: null  # For cross-validation: one of this many folds is the validation split.
fold: null  # Which one, from 0.
group: null  # A column, such as a patient's id. Rows that share its value stay in one split.
ignore: []  # Columns to leave out.
numeric: []  # Columns to read as numbers, whatever they look like.
categorical: []  # Columns to read as categories, whatever they look like.
text: []  # Columns to read as free text.
missing: [NA, N/A, n/a, "#N/A", NaN, nan, "null", "NULL", "?"]  # Besides empty cells.
missing_target: error  # error or drop
max_categories: 1000
text_features: 2048  # For each text column.
# How the file is spelt. null finds it from the file.
separator: null  # One character, or comma, semicolon, tab or space.
charset: null
sheet: null  # Of a workbook.
header: null
skip_lines: null  # Lines above the table.
decimal: null  # point or comma
date_order: null  # dmy or mdy
allow_leakage: false  # true lets copies of a row, and the rows of one identifier, lie in several splits.
allow_new_categories: false  # true accepts a file in which most of a column's values are new to the model.
read_as_release: null  # 0.1 or 0.2 reads files by that release's rules. A stored run keeps the rules that it had.
