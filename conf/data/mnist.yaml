_target_: runner.plugins.data.mnist
root: null  # A folder that holds the four IDX files. Without it they are downloaded, once per host.
val_rows: 5000  # Taken from the end of the training file.
