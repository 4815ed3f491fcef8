defaults:
  - _self_
  - model: mlp
  - data: digits
  - task: auto
  - optimizer: sgd
  - scheduler: constant
  - strategy: single
  - sharding: auto
  - scaling: fixed
  - cluster: auto
  - logger: wandb
  - callbacks: null
  - experiment: null
  - debug: none
  - override hydra/help: lockstep
  - override hydra/launcher: lockstep

seed: 0
parity: exact  # exact or fast
resume: null  # A run folder to continue.
resume_step: null  # With resume: go on from this step's checkpoint, in a new run folder.
resume_changed_code: false  # Go on although your source files have changed. The run is then not exact.
init_from: null  # A run folder or a weights file to start a new experiment from.

batch:
  size: null  # Global, before scaling. Unset: that of a Lightning train_dataloader, or else 64.
  slices: null  # min(8, size), or with BatchNorm as many as leave 32 rows; under parity=fast, one per replica.
  slicing: auto  # What each slice runs: the whole step, or only the calls of its networks. auto, step or networks.
  collate: auto  # Under slicing=step, what a collate_fn of yours gets: auto, whole or slices.
  shuffle: null  # As a Lightning train_dataloader does, or else true.
  eval_rows: null  # Per evaluation slice: a loader's own batches, or 8 training slices (1 for conversations), 256 at most.

trainer:
  nodes: 1
  devices: 1  # Per node. auto takes every GPU.
  accelerator: auto  # auto, cpu or gpu
  precision: 32  # 32, 64, bf16-mixed, bf16-true or 16-mixed
  threads: null  # 1; under parity=fast, the cores are shared out.
  loader_workers: 0
  compile: false  # torch.compile the model.
  graphs: auto  # On a GPU, replay slices from CUDA graphs: auto, true or false.
  concurrent_slices: auto  # How many of them run at once on a GPU.
  activation_checkpointing: false  # Compute repeated blocks again to save memory: true, or a list of class names.
  matmul_precision: highest  # highest, high (TF32) or medium
  channels_last: false
  rewritten_parameters: []  # And large buffers, if a step writes to them. A run finds them, and lists here any that it found late.
  sync_batchnorm: false  # Normalise over the whole batch, rather than within each slice.
  max_epochs: null  # 10, unless max_steps is set.
  min_epochs: null  # No callback stops the run before these.
  max_time: null  # DD:HH:MM:SS
  accumulate_grad_batches: 1
  limit_train_batches: null  # Per epoch. A whole number counts batches, and a fraction is a share.
  limit_val_batches: null
  limit_test_batches: null
  num_sanity_val_steps: 0
  max_steps: null  # With max_epochs, the run ends at whichever comes first.
  gradient_clip_val: null  # The largest norm of the whole gradient.
  gradient_clip_algorithm: norm  # norm, or value to clip each number.
  log_every_n_steps: 10
  check_val_every_n_epoch: 1
  val_check_interval: null  # Batches, or a share of an epoch. Unset: at its end.
  validate_every_n_steps: null  # Wins over those two.
  generation:  # Text that a language model writes at each validation.
    samples: 3  # 0 for none.
    tokens: 48  # At most, in each.
    temperature: null  # 0 takes the likeliest token. Unset: 0 for an answer, and 0.8 for plain text.
  checkpoint_every_n_steps: null  # At the ends of epochs, 10 s apart or more, and at least every 5 minutes.
  keep_checkpoints: 2  # The newest so many, or all.
  max_restarts: 0  # From the last checkpoint, after a process dies.
  timeout: 300  # Seconds without progress before a process counts as stuck.

debug:
  eval_slices: null
  overfit: false
  profile: false
  pdb: false

callbacks: null
