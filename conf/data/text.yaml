_target_: runner.plugins.data.text.text
path: ???  # A text file, or a folder of them.
context: 64  # Tokens in a row.
val_size: 0.05  # Shares of the text. Its end is the test split, and the part before it validates.
test_size: 0.05
charset: null  # For files without a byte-order mark. null finds it from each file.
allow_leakage: false  # true lets copies of a row lie in several splits.
read_as_release: null  # 0.1 or 0.2 reads files by that release's rules. A stored run keeps the rules that it had.
