app_name: Lockstep
header: Lockstep runs one experiment on any layout, and gives the same weights, bit for bit.
footer: Use --hydra-help for Hydra's own flags, such as --cfg job and --config-dir.
template: |
  ${hydra.help.header}

  == Examples ==
  python -m runner                                    train the default experiment
  python -m runner strategy=ddp trainer.nodes=3       the same fingerprint, on 3 replicas
  python -m runner strategy=fsdp trainer.nodes=3      the same again, each replica with a part of the model
  python -m runner data=mnist model=cnn optimizer=adam
  python -m runner -m optimizer.lr=0.01,0.1 seed=0,1  a sweep
  python -m runner resume=RUN_FOLDER                  continue a run, on any layout
  python -m runner debug=smoke                        a few batches of each phase

  == Commands ==
  python -m runner plan [overrides]                   show the batch arithmetic, without training
  python -m runner verify [overrides]                 train a few steps on several layouts, and compare the bits
  python -m runner compare FOLDER...                  say whether runs differ, and why
  python -m runner evaluate RUN_FOLDER [overrides]    score saved weights, and write predictions
  python -m runner doctor [overrides]                 check devices, versions and links
  python -m runner runs [FOLDER...]                   list, filter and sort runs
  python -m runner rerun RUN_FOLDER [overrides]       train a stored experiment anew, and check its fingerprint
  python -m runner export RUN_FOLDER OUT              write the model for transformers, peft or safetensors

  lockstep is short for python -m runner. For tab completion: eval "$$(lockstep -sc install=bash)"

  == Choices (group=option) ==
  $APP_CONFIG_GROUPS
  == Settings (key=value) ==
  $CONFIG
  ${hydra.help.footer}
