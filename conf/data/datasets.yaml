# A Hugging Face data set.
_target_: runner.plugins.data.huggingface.datasets
_recursive_: false  # The reader builds any transforms.
path: ???  # Its name on the Hub, or a folder that save_to_disk wrote.
name: null  # One of its subsets.
revision: null  # A branch, tag or commit on the Hub.
reader: null  # table, image_folder, conversations or text. Unset: that which suits the columns.
train_split: null  # Unset: train, validation and test.
val_split: null
test_split: null
# These go to the reader, unless they are null. Add any other of its settings with +.
target: null  # Unset: the one ClassLabel column, or that named label.
val_size: null
test_size: null
split_seed: null
ignore: null
size: null
transform: null
context: null
chat_template: null
