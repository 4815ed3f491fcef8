_target_: runner.plugins.data.image_folder.image_folder
_recursive_: false  # The data builds its transforms.
path: null  # One folder per class, or train, val and test folders of those; or any folder with a table of labels.
labels: null  # Tables of file names and labels. Without it: those in path. false takes the folders' names.
target: null  # Their column of labels. Without it: the only one, or that named label or class.
size: null  # A side, or [height, width]. Without it: a pretrained model's, or the median size, scaled down to at most 64 a side.
channels: null  # 1 or 3. Without it: 1 if every training image is grey.
val_size: 0.1  # The share of each class, where there is no val folder.
test_size: 0.1
split_seed: 0
folds: null  # For cross-validation: one of this many folds is the validation split.
fold: null  # Which one, from 0.
transform: null  # A list of _target_s, which are applied to each training image.
shift: 0.0  # Training images move by up to this share of each side, as in 0.05.
flip: false  # Mirror half of the training images.
allow_leakage: false  # true lets copies of a row lie in several splits.
read_as_release: null  # 0.1 or 0.2 reads files by that release's rules. A stored run keeps the rules that it had.
