# The data's own task: classification, unless the data turns out to need another.
defaults:
  - classification
