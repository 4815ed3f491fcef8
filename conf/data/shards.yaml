# Many Parquet or JSON Lines files, streamed. Columns are read as with data=table.
_target_: runner.plugins.data.shards.dataset.shards
path: null  # A folder, a glob or an fsspec URL. Folders or files may be named train, val and test.
target: null
val_path: null
test_path: null
block_rows: 4096  # Rows are read, and shuffled, in blocks of this many.
sample_rows: 20000  # The encoding is fitted on this many training rows, drawn from all files.
ignore: []
numeric: []
categorical: []
text: []
missing: [NA, N/A, n/a, "#N/A", NaN, nan, "null", "NULL", "?"]
max_categories: 1000
text_features: 2048
decimal: null  # point or comma
date_order: null  # dmy or mdy
allow_leakage: false  # true lets copies of a row lie in several splits.
read_as_release: null  # 0.1 or 0.2 reads files by that release's rules. A stored run keeps the rules that it had.
