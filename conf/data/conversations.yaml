# A JSON, JSON Lines or Parquet file of chats, or of prompts with their answers.
_target_: runner.plugins.data.conversations.dataset.conversations
path: ???
val_path: null  # A split with a file of its own takes no rows from path.
test_path: null
val_size: 0.05  # A share of the rows, or a number of rows.
test_size: 0.05
split_seed: 0
folds: null  # For cross-validation: one of this many folds is the validation split.
fold: null  # Which one, from 0.
context: null  # Longer rows are cut. Unset: all that a pretrained model reads, or 1024 bytes.
chat_template: null  # plain, or a Jinja file. Unset: the tokenizer's own.
ignore_keys: []  # Keys of rows or messages to leave out.
allow_leakage: false  # true lets copies of a row lie in several splits.
read_as_release: null  # 0.1 or 0.2 reads files by that release's rules. A stored run keeps the rules that it had.
